"""The loader of a split that is a stream. It shares the collator and the device stage with indexed data."""
