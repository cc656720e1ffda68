# @package _global_
# A forecast of daily bike rentals, tested on the latest days
# The file is day.csv of UCI's Bike Sharing Dataset (Fanaee-T and Gama, 2013).
defaults:
  - override /data: table

score_at: last # 28 validation rows are too few to select an epoch
data:
  path: bike-sharing-day.csv
  target: cnt
  # instant is the row index, casual and registered sum to the target, and the date encodes the others
  drop: [instant, casual, registered, yr, mnth, season]
  split_by_time: dteday
  val_size: 28 # small, so that training includes recent days

# Two years of data are too few to learn interactions of trend, season and weather, so the model multiplies
# one coarse function per column.
model:
  hidden: []
  bins: 8
  decorrelate: false
  task: mlplab.model.tasks.regression.SkewedRegression
optimizer:
  weight_decay: 2
trainer:
  max_epochs: 100
