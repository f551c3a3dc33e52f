# Images are squeezed to a square, so that evaluation scores all of each and no padding passes for a class.
size: 256
stored_size: null    # size * 256 / 224
interpolation: null  # of the resizes in train and eval; bilinear
fixed:
  Resize: {height: $stored_size, width: $stored_size, interpolation: 3, mask_interpolation: 6}    # INTER_NEAREST_EXACT
train:
  RandomResizedCrop: {size: [$size, $size], scale: [0.4, 1.0], mask_interpolation: 6}
  HorizontalFlip: {p: 0.5}
eval:
  Resize: {height: $size, width: $size, mask_interpolation: 6}
normalize: imagenet
