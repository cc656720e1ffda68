# @package _global_
# The classic Keras recipe on cats-and-dogs/{train,val}/{cat,dog}.
defaults:
  - override /data: image_folder
  - override /augment: affine
  - override /optimizer: sgd
  - override /scheduler: constant

data:
  path: cats-and-dogs
  image_size: 128
  batch_size: 32
  split_seed: 42
  val_size: 0.2 # used only if there is no val/
  test_size: 0
  task: multiclass # two softmax outputs instead of one sigmoid
  standardize: false
augment:
  rotation: 20
  shift: 0.2
  shear: 0.2
  zoom: 0.2
  horizontal_flip: true
model:
  whiten: null
  mirror: false
  hidden: [512, 256, 128]
  activation: relu
  norm: null
  init: glorot
optimizer:
  momentum: 0.0
trainer:
  max_epochs: 10
