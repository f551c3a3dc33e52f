"""The loaders, their worker processes, and the shared memory that batches travel in."""
