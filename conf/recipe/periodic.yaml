# @package _global_
# An optional member of table_best: AdamW and periodic features.
defaults:
  - override /optimizer: adamw_table

model:
  activation: silu
  dropout: 0.2
  bins: 0
optimizer:
  weight_decay: 0.3
