# @package _global_
# MNIST with 784-1000-10 and plain SGD with momentum.
defaults:
  - override /data: mnist
  - override /optimizer: sgd

data:
  standardize: false
model:
  hidden: [1000]
optimizer:
  lr: 0.1
