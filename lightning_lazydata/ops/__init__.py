"""Ops: what steps do to a sample, as plain numbers. They are never random, and know no augmentation library.

A step draws ops, or its library's call is recorded as ops. `apply.py` carries them out on every field of a sample.
"""
