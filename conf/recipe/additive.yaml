# @package _global_
# A member of table_best: one function per column and no hidden layer, for small or noisy tables.
model:
  hidden: []
  bins: 12
  decorrelate: false
optimizer:
  adam_lr: 0.01
  weight_decay: 1
