"""Fingerprints of steps and sources, by which the cache notices a change."""
