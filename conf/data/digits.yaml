# @package _global_
# scikit-learn's 1,797 handwritten 8×8 digits. They need no download.
data:
  _target_: mlplab.DigitsDataModule
  batch_size: 64
  split_seed: 0
  val_size: 0.15 # a fraction of the rows, or a count
  test_size: 0.15
  folds: null # number of cross-validation folds; sweep data.fold over them
  fold: 0
  train_size: null # a fraction or a count of the training rows; null is all
  label_noise: 0.0 # the fraction of training labels that are resampled
  task: null # multiclass, binary or regression; null infers it
  standardize: true
