# @package _global_
# CIFAR-10 from cifar10/{train,test}/CLASS/: a residual MLP on whitened pixels.
defaults:
  - override /data: image_folder
  - override /augment: jitter
  - override /optimizer: muon
  - override /scheduler: linear

score_at: last
data:
  path: cifar10
  batch_size: 2000
  val_size: 2000
augment:
  rotation: 10
  zoom: 0.2
  brightness: 0.25
  contrast: 0.7
  saturation: 0.9
model:
  whiten: 256
  hidden: [256, 1024, 1024, 1024] # the first is also the width of the residual stream
  residual: true
  activation: gelu
  input_noise: 0.4
  label_smoothing: 0.05
optimizer:
  lr: 0.03
  adam_lr: 2e-3
  weight_decay: 0.06
  momentum: 0.8
scheduler:
  interval: step
  warmup_steps: 0.03
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 10
  precision: auto
