# @package _global_
# Images in one directory per class, with or without train/, val/ and test/.
defaults:
  - override /augment: affine # augment=photos also flips horizontally
  - override /optimizer: muon_images
  - override /scheduler: linear

data:
  _target_: mlplab.ImageFolderDataModule
  path: ???
  backbone: null # a frozen timm model, by name or directory, whose features replace the pixels; see experiment=photos
  views: 2 # with a backbone, the number of augmented views per training image
  image_size: null # a side, or [height, width]; null is 32, or the backbone's input size up to 224
  channels: 3 # 1 is grayscale
  max_pixel_value: null # white in 16-bit, 32-bit and float files, such as 4095 for 12-bit data; null uses the file type's range
  ignore_extra_bands: false # true discards TIFF bands besides color and alpha, such as infrared
  batch_size: auto # proportional to the square root of the number of training images
  split_seed: 0
  val_size: 0.15 # a fraction of the training images, or a count; used only if there is no val/
  test_size: 0.15 # the same for test/; 0 draws no test split
  folds: null # number of cross-validation folds; sweep data.fold over them
  fold: 0
  train_size: null # a fraction or a count of the training rows; null is all
  label_noise: 0.0 # the fraction of training labels that are resampled
  split_by_folder: null # keep each subdirectory of a class, such as a patient's, in one split; null does so if each class has 3 or more
  task: null # multiclass, binary or reconstruction; null infers it
  positive: null # the positive class of a binary task
  standardize: true # false keeps pixels in [0, 1]
model:
  whiten: 256 # null disables whitening
  mirror: ${oc.select:augment.horizontal_flip,false} # a model trained with flips also averages its predictions over them
  hidden: [512]
trainer:
  max_epochs: 60
