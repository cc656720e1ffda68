# The Muon defaults of data=table.
defaults:
  - muon
  - _self_

lr: 0.035
adam_lr: 8e-3
weight_decay: 0.6
momentum: 0.85
