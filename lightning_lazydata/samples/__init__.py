"""Reads samples by row: from the cache, from the source or from memory, whole or as patches."""
