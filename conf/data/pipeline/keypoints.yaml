# As detection, but with no flip, which without flip_pairs would leave left and right keypoints under each other's names.
defaults:
  - detection
  - _self_

train:
  HorizontalFlip: null
