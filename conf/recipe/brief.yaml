# @package _global_
# A member of table_best: residual blocks on decorrelated inputs, with few epochs to avoid overfitting.
model:
  hidden: [96, 96]
  residual: true
  dropout: 0.2
trainer:
  max_epochs: 15
