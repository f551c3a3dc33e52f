"""Checks of a pipeline's steps, where a mistake would give wrong batches and no error."""
