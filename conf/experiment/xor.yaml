# @package _global_
# One hidden layer and one sigmoid output solve XOR
defaults:
  - override /data: xor

data:
  batch_size: 8
model:
  hidden: [8]
  activation: tanh
optimizer:
  lr: 0.05
