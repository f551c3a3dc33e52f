size: 32
fixed:
  SmallestMaxSize: {max_size: $size, interpolation: 3}
  CenterCrop: {height: $size, width: $size}
train:
  Pad: {padding: 4}
  RandomCrop: {height: $size, width: $size}
  HorizontalFlip: {p: 0.5}
eval: {}
normalize: dataset
