"""The stages of a pipeline: parsing, seeding, fingerprints and fast paths."""
