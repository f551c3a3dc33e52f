"""Runs a stage's steps on a sample, or plans them for a whole batch."""
