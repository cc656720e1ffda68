# @package _global_
# MNIST with 784-256-128-10.
defaults:
  - override /data: mnist

model:
  hidden: [256, 128]
