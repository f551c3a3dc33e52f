"""Samples, their fields, and the kinds that say how each field is moved and batched."""
