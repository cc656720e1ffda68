seed: 1
engine: auto
monitor: null
threads: 1
tf32: true
init_from: null
figures: false
augment: {}
model:
  _target_: mlplab.MLPModule
  hidden:
  - 4
  width: null
  depth: null
  activation: relu
  dropout: 0.25
  norm: null
  init: default
  label_smoothing: 0.0
  class_weights: null
  embedding: 1
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  fused: true
scheduler:
  _target_: mlplab.model.optimizers.CosineDecay
  epochs: 4
  warmup_epochs: 0
trainer:
  max_epochs: 4
  accelerator: auto
  devices: 1
  precision: 32-true
  gradient_clip_val: null
  gradient_clip_algorithm: norm
callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    patience: 100
    min_delta: 0.0
data:
  _target_: mlplab.TableDataModule
  path: /project/orders.csv
  target: returned
  drop: []
  missing: []
  columns: null
  reader: null
  split_by_time: null
  split_by_group: null
  batch_size: 8
  split_seed: 0
  val_size: 0.15
  test_size: 0.15
  folds: null
  fold: 0
  task: null
