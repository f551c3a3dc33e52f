# @package _global_
# The preset's steps, with colour jitter after them and MixUp on each batch.
defaults:
  - override /data/pipeline: imagenet

data:
  pipeline:
    train:
      ColorJitter: {p: 0.8}
    batch:
      MixUp: {_target_: torchvision.transforms.v2.MixUp, alpha: 0.2}
