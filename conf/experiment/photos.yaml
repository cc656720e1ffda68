# @package _global_
# An MLP on frozen DINOv2 features: experiment=photos data.path=DIR
defaults:
  - override /data: image_folder
  - override /augment: none
  - override /optimizer: adamw
  - override /scheduler: cosine

data:
  backbone: vit_small_patch14_dinov2.lvd142m # 88 MB, downloaded once
  image_size: 168 # a multiple of its 14-pixel patches
  batch_size: 64
model:
  whiten: null
  hidden: [256]
  activation: gelu
  norm: layer
  dropout: 0.5
  label_smoothing: 0.1
optimizer:
  weight_decay: 0.1
trainer:
  max_epochs: 20
