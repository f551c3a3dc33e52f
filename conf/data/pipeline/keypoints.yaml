# As detection, but with no flip, since not every source says which of its keypoints are left and right.
defaults:
  - detection
  - _self_

train:
  HorizontalFlip: null
