"""The cache: what identifies it, how it is built, and how it is read."""
