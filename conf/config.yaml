# Later entries take precedence: data overrides the groups above it, and an experiment overrides everything.
defaults:
  - _self_
  - hydra: default
  - augment: none
  - model: mlp
  - optimizer: adamw
  - scheduler: constant
  - trainer: default
  - callbacks: default
  - data: digits
  - experiment: null

seed: 0 # seeds initialization, shuffling, dropout and augmentation; splits use data.split_seed
engine: auto # auto, packed or lightning
monitor: null # metric that selects the epoch and ranks trials; null is val/acc, val/auroc or val/rmse, by task
score_at: best # epoch to evaluate and save as best.ckpt: best (by monitor), last, or loss (lowest val/loss)
threads: null # CPU threads per trial; null divides the cores among the workers
tf32: true # TF32 matmuls and convolutions on the GPU
init_from: null # a run, sweep or checkpoint to fine-tune
diagnostics: false # log per-layer norms, dead units and histograms to TensorBoard
ensemble: false # build an ensemble when a sweep ends; the sweep directory then resolves to it
figures: true # draw figures for a single run or a sweep's best trial
