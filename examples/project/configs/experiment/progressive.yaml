# @package _global_
# Small crops first, and no colour jitter at the end. All epochs share the baseline's cache.
defaults:
  - strong
  - _self_

data:
  schedule:
    0: {size: 64}
    2: {size: "${data.pipeline.size}"}
    12: {train: {ColorJitter: null}}
