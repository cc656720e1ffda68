# @package _global_
# A study: the error follows a power law in the training set size until the width limits it
defaults:
  - override /data: mnist
  - override /scheduler: linear

score_at: last
model:
  depth: 1
optimizer:
  lr: 5e-3
scheduler:
  interval: step
trainer:
  max_epochs: null
  max_steps: 2000 # the same for every size
  check_val_every_n_epoch: 2000 # validate only at the end

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.train_size: 100,300,1000,3000,10000,30000
      model.width: 16,64,256
      seed: 0,1,2
