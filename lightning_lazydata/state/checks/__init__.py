"""The checks that stop a run early: before a cache is built, and before a model is scored."""
