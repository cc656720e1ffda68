# @package _global_
# A CSV, TSV, Parquet or Excel file: data=table data.path=FILE data.target=COLUMN
defaults:
  - override /model: mlp_table
  - override /optimizer: muon_table
  - override /scheduler: linear_table

score_at: loss # select the epoch by validation loss, unless monitor is set

data:
  _target_: mlplab.TableDataModule
  path: ???
  target: ??? # a column name or index (-1 is the last), or a list of numeric targets or labels
  weight: null # a column of row weights, for the loss and the metrics
  positive: null # the positive class of a binary task; null selects yes, true or 1, otherwise the minority class
  drop: [] # columns to exclude
  missing: [] # markers of a missing value, such as -999
  columns: null # overrides how columns are read: {zip: category}; number, category, date, text or vector
  reader: null # as in data.reader={sheet:Sales}; also header, subheader, dayfirst, decimal_separator, encoding, delim, quote, escape, comment and skip
  split_by_time: null # a column: train on the earliest rows and test on the latest
  split_by_group: null # a column: rows that share its value stay in one split
  batch_size: auto # 3 * sqrt(training rows), so that small tables get enough steps per epoch
  split_seed: 0
  val_size: 0.15 # a fraction of the rows, or a count
  test_size: 0.15
  folds: null # number of cross-validation folds; sweep data.fold over them
  fold: 0
  train_size: null # a fraction or a count of the training rows; null is all
  label_noise: 0.0 # the fraction of training labels that are resampled
  task: null # multiclass, binary, regression, or reconstruction with data.target=null; null infers it

trainer:
  max_epochs: 25
