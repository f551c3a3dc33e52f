"""Compiled kernels, which give the libraries' own pixels. They are optional: `available.py` loads them, and
`checks.py` compares each with its library.

Some crop, resize, pad, flip and normalize a whole batch in one pass; `warp_images.py` calls them. The others do one
operation of a library to one RGB image; `pillow.py`, `opencv.py` and `convolution.py` call those.
"""
