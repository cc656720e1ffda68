# Arguments of lightning.Trainer. Add others with +, as in +trainer.accumulate_grad_batches=4
max_epochs: 10
max_steps: null # training ends at whichever limit comes first
check_val_every_n_epoch: 1 # the last epoch is always validated
accelerator: auto # an NVIDIA GPU if usable, otherwise the CPU
devices: 1 # per trial; a sweep distributes its trials over all devices
precision: 32-true # or bf16-mixed; auto is bf16-mixed on a device with bf16 instructions
gradient_clip_val: null
gradient_clip_algorithm: norm # or value
