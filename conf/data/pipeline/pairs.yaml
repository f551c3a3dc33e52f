# Nothing is resized, which would blur the noise or the detail that a model is to learn. size is in the image's pixels.
size: 128
fixed: {}
train:
  RandomCrop: {height: $size, width: $size, pad_if_needed: true}
  HorizontalFlip: {p: 0.5}
eval:
  CenterCrop: {height: $size, width: $size, at_most: true}    # padding would count as perfectly restored pixels
normalize: unit
