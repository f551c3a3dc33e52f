defaults:
  - imagenet
  - _self_

train:
  ColorJitter: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, p: 0.8}
  OneOf:
    p: 0.3
    transforms:
      GaussianBlur: {}
      Sharpen: {}
      Posterize: {}
  CoarseDropout: {num_holes_range: [1, 1], hole_height_range: [0.15, 0.5], hole_width_range: [0.15, 0.5], p: 0.25}
