# @package _global_
# A member of table_best: deeper and smoother, for low-noise tables.
model:
  hidden: [128, 128, 128]
  activation: gelu
  dropout: 0.05
  bins: 12
  decorrelate: false
optimizer:
  weight_decay: 0.4
trainer:
  max_epochs: 30
