# @package _global_
# A member of table_best: two residual blocks with layer norm, whose errors differ from a plain MLP's.
model:
  hidden: [96, 96]
  residual: true
  dropout: 0.2
  decorrelate: false
trainer:
  max_epochs: 20
