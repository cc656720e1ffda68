_target_: hydra_plugins.mlplab_plugins.SearchSweeper
sampler: tpe
n_trials: 64
round_size: 8 # configs sampled per round; use 32 per GPU
keep: 0.5 # the fraction of trials that continue after 2, 4, 8... validations; 1 disables pruning
seed: 0
params: null # the search space, when set in an experiment file
