# @package _global_
# MNIST with 784-128-10.
defaults:
  - override /data: mnist

model:
  hidden: [128]
