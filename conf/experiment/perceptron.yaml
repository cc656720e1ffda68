# @package _global_
# Rosenblatt's perceptron: it solves blobs, but not data=xor
defaults:
  - override /model: perceptron
  - override /optimizer: sgd
  - override /data: blobs

data:
  batch_size: 1
optimizer:
  lr: 1.0
  momentum: 0.0
trainer:
  max_epochs: 5
