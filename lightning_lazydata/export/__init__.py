"""Exports: writing one from a DataModule, and setting a DataModule up to train from one."""
