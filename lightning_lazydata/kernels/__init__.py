"""Compiled kernels, which crop, resize, pad, flip and normalize a batch in one pass, with the libraries' own pixels.

They are optional. `available.py` says whether they can be used, and `warp.py` is their Python face.
"""
