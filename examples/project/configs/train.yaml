defaults:
  - data: lazy
  - _self_
  - experiment: baseline

hydra:
  searchpath: [pkg://lightning_lazydata.conf]

data:
  batch_size: 32
  pipeline:
    size: 128

model:
  architecture: resnet18
  learning_rate: 0.001

trainer:
  _target_: lightning.Trainer
  max_epochs: 15
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
    name: logs
    version: ""
