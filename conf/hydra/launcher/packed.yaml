_target_: hydra_plugins.mlplab_plugins.PackedLauncher
workers: null # worker processes; null is one per GPU, or one per core without a GPU
pack_size: null # concurrent trials per worker; null is 32 on a GPU and 1 on the CPU
