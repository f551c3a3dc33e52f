fixed: {}
train: {}
eval: {}
normalize: unit
