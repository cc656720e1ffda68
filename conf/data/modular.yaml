# @package _global_
# (a + b) mod data.modulus, from one-hot a and b. It trains on 60% of the pairs.
data:
  _target_: mlplab.data.modular.ModularDataModule
  modulus: 47
  batch_size: null # the full batch
  split_seed: 0
  val_size: 0.2 # a fraction of the pairs, or a count
  test_size: 0.2
  folds: null
  fold: 0
  train_size: null # a fraction or a count of the training rows; null is all
  label_noise: 0.0 # the fraction of training labels that are resampled
  task: null
  standardize: false
