_target_: mlplab.model.optimizers.CosineDecay
epochs: ${trainer.max_epochs}
interval: epoch # or step, which updates the learning rate after each batch
warmup_epochs: 0
warmup_steps: 0 # with interval=step: a count, or a fraction of all steps
