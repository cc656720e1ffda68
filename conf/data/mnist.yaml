# @package _global_
# MNIST, with its official 10,000 test images.
data:
  _target_: mlplab.MNISTDataModule
  path: null # the directory that contains MNIST/raw/; null downloads it to the cache
  batch_size: 128
  split_seed: 0
  val_size: 5000 # held out from the 60,000 training images
  folds: null # number of cross-validation folds; sweep data.fold over them
  fold: 0
  train_size: null # a fraction or a count of the training rows; null is all
  label_noise: 0.0 # the fraction of training labels that are resampled
  task: null
  standardize: true # false keeps pixels in [0, 1]
