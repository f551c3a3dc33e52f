defaults:
  - data: lazy
  - _self_

hydra:
  searchpath: [pkg://lightning_lazydata.conf]

learning_rate: 0.005
trainer:    # add any argument of Lightning's Trainer, as in +trainer.precision=bf16-mixed
  max_epochs: 20
  devices: 1
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
