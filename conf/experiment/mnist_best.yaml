# @package _global_
# The most accurate MNIST recipe: Muon and elastic distortion for 130 epochs.
defaults:
  - override /data: mnist
  - override /augment: elastic
  - override /optimizer: muon
  - override /scheduler: linear

score_at: last # about 20 errors on 3,000 validation images are too few to rank the late epochs
data:
  batch_size: 1900
  val_size: 3000
model:
  hidden: [512, 512, 512]
  activation: gelu
  label_smoothing: 0.1
optimizer:
  lr: 0.03
  adam_lr: 3e-3
  weight_decay: 0.05
  momentum: 0.8
scheduler:
  interval: step
  warmup_steps: 0.03
trainer:
  max_epochs: 130
  check_val_every_n_epoch: 10
  precision: auto
