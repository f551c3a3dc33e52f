# No crop: the longer side is scaled to size, and the shorter is padded with black.
size: 224
fixed:
  LongestMaxSize: {max_size: $size, interpolation: 3}
  PadIfNeeded: {min_height: $size, min_width: $size}
train:
  HorizontalFlip: {p: 0.5}
eval: {}
normalize: imagenet
