# @package _global_
# The deep autoencoder of Hinton and Salakhutdinov (2006): MNIST with a 30-dimensional code.
defaults:
  - override /data: mnist
  - override /augment: affine
  - override /optimizer: muon
  - override /scheduler: linear

data:
  task: reconstruction
  batch_size: 1000
  val_size: 3000
augment: # mild augmentation, to prevent overfitting
  rotation: 8
  shift: 0.03
  zoom: 0.08
  fill: constant
model:
  hidden: [1000, 500, 250, 30, 250, 500, 1000]
  activation: [silu, silu, silu, identity, silu, silu, silu] # the code, features(images, layer=3), is linear
  init: glorot
optimizer:
  lr: 0.015
  adam_lr: 3e-3
  weight_decay: 0.02
scheduler:
  interval: step
  warmup_steps: 0.03
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 4
  precision: auto
