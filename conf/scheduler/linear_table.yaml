# The linear decay of data=table.
defaults:
  - linear
  - _self_

interval: step
warmup_epochs: 0.5
