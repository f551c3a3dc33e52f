"""Shards, the files that hold records: one format, one writer and one reader for caches and exports."""
