# @package _global_
# A study: with noisy labels, test error peaks at the interpolation threshold and then falls again
defaults:
  - override /optimizer: adam

score_at: last # selecting the best epoch would hide the peak
data:
  label_noise: 0.2
  batch_size: null
model:
  depth: 1
optimizer:
  lr: 1e-2
trainer:
  max_epochs: 2000 # one full-batch step per epoch
  check_val_every_n_epoch: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.width: 3,4,6,8,12,16,24,32,48,64,128,256
      seed: 0,1,2,3
