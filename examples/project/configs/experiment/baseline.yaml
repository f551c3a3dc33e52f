# @package _global_
# A random crop and a flip.
defaults:
  - override /data/pipeline: imagenet
