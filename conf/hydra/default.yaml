defaults:
  - override launcher: packed
  - override sweeper: grid
  - override job_logging: none
  - override hydra_logging: none

job:
  name: train
run:
  dir: ${mlplab.new_folder:${hydra.runtime.choices.experiment},${hydra.runtime.choices.data}}
sweep:
  dir: ${mlplab.new_folder:${hydra.runtime.choices.experiment},${hydra.runtime.choices.data}}
  subdir: ${mlplab.trial_folder:${hydra.job.num},${hydra.job.override_dirname}}
