# The source's own preset. It has no steps, so a pipeline in your YAML replaces it whole.
size: null
stored_size: null
interpolation: null
normalize: auto
