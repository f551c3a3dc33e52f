"""`lazydata info`: what the data holds, and the shapes that the pipeline gives it."""
