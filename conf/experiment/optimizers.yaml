# @package _global_
# A study: SGD, AdamW and Muon, each at its best learning rate
defaults:
  - override /data: mnist
  - override /scheduler: linear

score_at: last
data:
  train_size: 0.25
  batch_size: 256
scheduler:
  interval: step
  warmup_steps: 0.1
trainer:
  max_epochs: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: sgd,adamw,muon
      optimizer.lr: 1e-3,3e-3,0.01,0.03,0.1,0.3,1
      seed: 0,1,2,3
