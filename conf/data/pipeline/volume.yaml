# For scans. Without `spacing` and `window`, voxels keep their grid and their values.
spacing: null    # millimetres to resample to: a number, or [depth, height, width]
window: null     # [low, high]: the values that become 0 and 1
fixed: {}
train: {}
eval: {}
normalize: unit
