# Two views of each image, with SimCLR's augmentation for ImageNet.
size: 224
stored_size: null    # size * 256 / 224
interpolation: null  # of the resizes in train and eval; bilinear
fixed:
  SmallestMaxSize: {max_size: $stored_size, interpolation: 3}
train:
  Views:
    count: 2
    transforms:
      RandomResizedCrop: {size: [$size, $size]}
      HorizontalFlip: {p: 0.5}
      ColorJitter: {brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, p: 0.8}
      ToGray: {p: 0.2}
      GaussianBlur: {blur_limit: 0, sigma_limit: [0.1, 2.0], p: 0.5}
eval:
  CenterCrop: {height: $size, width: $size}
normalize: imagenet
