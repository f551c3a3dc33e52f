"""`dm.preview()` and `lazydata preview`: a picture of a few samples at each stage."""
