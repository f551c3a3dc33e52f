"""Sources that wrap a user's own Dataset or IterableDataset."""
