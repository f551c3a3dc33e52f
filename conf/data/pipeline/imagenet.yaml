size: 224
stored_size: null    # size * 256 / 224
interpolation: null  # of the resizes in train and eval; bilinear
fixed:
  SmallestMaxSize: {max_size: $stored_size, interpolation: 3}    # INTER_AREA: linear aliases on large photos
train:
  RandomResizedCrop: {size: [$size, $size]}
  HorizontalFlip: {p: 0.5}
eval:
  CenterCrop: {height: $size, width: $size}
normalize: imagenet
