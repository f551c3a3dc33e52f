defaults:
  - imagenet
  - _self_

train:
  RandAugment: {_target_: torchvision.transforms.v2.RandAugment, num_ops: 2, magnitude: 9}
