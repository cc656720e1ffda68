# @package _global_
# A study: modular addition is memorized long before it generalizes, and weight decay shortens the delay
defaults:
  - override /data: modular

score_at: last
model:
  hidden: [256]
optimizer:
  lr: 1e-2
  betas: [0.9, 0.98]
trainer:
  max_epochs: 4000 # one full-batch step per epoch
  check_val_every_n_epoch: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.weight_decay: 0,0.1,0.3,1
      seed: 0,1,2
