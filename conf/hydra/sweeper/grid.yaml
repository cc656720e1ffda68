_target_: hydra_plugins.mlplab_plugins.GridSweeper
params: null # the values to sweep, when set in an experiment file
