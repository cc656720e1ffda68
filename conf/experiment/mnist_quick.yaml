# @package _global_
# A fast, accurate MNIST recipe: Muon and elastic distortion for 34 epochs.
defaults:
  - override /data: mnist
  - override /augment: elastic
  - override /optimizer: muon
  - override /scheduler: linear

score_at: last # about 25 errors on 3,000 validation images are too few to rank the late epochs
data:
  batch_size: 1900
  val_size: 3000
augment: # milder, because training is short
  rotation: 10
  zoom: 0.12
  elastic: 0.032
model:
  hidden: [384, 384, 384]
  activation: gelu
  label_smoothing: 0.1
optimizer:
  lr: 0.04
  adam_lr: 4e-3
  weight_decay: 0.07
  momentum: 0.75
scheduler:
  interval: step
  warmup_steps: 0.03
trainer:
  max_epochs: 34
  check_val_every_n_epoch: 5
  precision: auto
