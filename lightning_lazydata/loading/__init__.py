"""From prepared samples to batches: order, workers, buffers and the loader."""
