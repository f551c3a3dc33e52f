"""Decodes image files to arrays."""
