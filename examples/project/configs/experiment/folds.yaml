# @package _global_
# A sweep: one run for each of three folds.
defaults:
  - baseline
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.split.fold: 0,1,2

data:
  split:
    folds: 3
