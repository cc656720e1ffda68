# @package _global_
# An optional member of table_best: fine bins with a high learning rate, regularized by dropout instead of weight decay.
model:
  dropout: 0.3
  bins: 64
  embedding: 6
  code_rate: 0.05
optimizer:
  lr: 0.03
  adam_lr: 0.02
  weight_decay: 0.2
trainer:
  max_epochs: 30
