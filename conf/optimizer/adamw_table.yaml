# AdamW with a learning rate tuned for tables.
defaults:
  - adamw
  - _self_

lr: 3e-3
