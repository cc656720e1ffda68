# @package _global_
# The most accurate table model: an ensemble of five recipes over five folds. Add data.path=FILE data.target=COLUMN
defaults:
  - override /data: table

ensemble: true
data:
  folds: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +recipe: default,residual,deep,additive,brief # files in conf/recipe
      data.fold: range(5)
