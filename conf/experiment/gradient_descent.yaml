# @package _global_
# A sweep: stochastic, mini-batch and full-batch gradient descent
defaults:
  - override /optimizer: sgd
  - override /data: moons

model:
  hidden: [32]
optimizer:
  lr: 0.1
  momentum: 0.0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.batch_size: 1,32,null # null is the full batch
      seed: 0,1,2
