# @package _global_
# A study: the best learning rate falls as the width grows, except under µP
defaults:
  - override /data: mnist
  - override /scheduler: linear

monitor: val/loss
model:
  depth: 3
  base_width: 128
scheduler:
  interval: step
trainer:
  max_steps: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.parametrization: standard,mup
      model.width: 128,256,512,1024
      optimizer.lr: 5e-4,1e-3,2e-3,4e-3,8e-3,0.016,0.032
      seed: 0,1,2
