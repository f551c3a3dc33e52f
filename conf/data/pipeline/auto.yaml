# The source's own preset. It has no steps, so a pipeline in your YAML that gives `normalize` replaces it whole.
defaults:
  - optional /lazydata_keys@_here_: any
  - _self_
size: null
stored_size: null
interpolation: null
normalize: auto
