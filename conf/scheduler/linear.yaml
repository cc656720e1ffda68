_target_: mlplab.model.optimizers.LinearDecay
epochs: ${trainer.max_epochs}
warmup_epochs: 0
