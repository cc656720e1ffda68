# Lowers the learning rate when `monitor` stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2
