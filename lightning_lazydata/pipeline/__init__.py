"""What the user writes as a pipeline: its stages, presets, schedule and `normalize`."""
