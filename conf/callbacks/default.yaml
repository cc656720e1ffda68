# Lightning callbacks, by name. best.ckpt and last.ckpt are written without one.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping # uses the top-level `monitor`
  patience: null # validations without improvement before stopping; null disables early stopping
  min_delta: 0.0
