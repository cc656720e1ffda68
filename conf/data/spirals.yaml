# @package _global_
# Two interleaved spirals.
data:
  _target_: mlplab.ToyDataModule
  pattern: spirals
  samples: 1000
  noise: 0.15 # maximum displacement of a point
  batch_size: 16 # null is the full batch
  split_seed: 0
  val_size: 0.15
  test_size: 0.15
  folds: null
  fold: 0
  train_size: null
  label_noise: 0.0
  task: null
  positive: null
  standardize: true

trainer:
  max_epochs: 40
