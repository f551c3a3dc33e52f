# torchvision's detectors take a list of images in 0-1, and pad and normalize them themselves.
size: 640
fixed:
  LongestMaxSize: {max_size: $size, interpolation: 3}
train:
  HorizontalFlip: {p: 0.5}
eval: {}
normalize: unit
