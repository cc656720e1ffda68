# @package _global_
# MNIST with two hidden layers, dropout and Adam.
defaults:
  - override /data: mnist
  - override /optimizer: adam
  - override /scheduler: cosine

model:
  hidden: [512, 512]
  dropout: 0.2
