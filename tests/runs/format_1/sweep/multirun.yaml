hydra:
  run:
    dir: sweep
  sweep:
    dir: /project/sweep
    subdir: ${mlplab.trial_folder:${hydra.job.num},${hydra.job.override_dirname}}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra_plugins.mlplab_plugins.GridSweeper
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.job.config.override_dirname.exclude_keys=['data','data.path','data.target','data.batch_size','model.hidden','model.embedding','trainer.max_epochs','threads','figures']
    - hydra.run.dir=sweep
    - hydra/launcher=basic
    - hydra.sweep.dir=sweep
    - hydra.sweep.dir='/project/sweep'
    - hydra.mode=MULTIRUN
    - hydra.output_subdir=null
    task:
    - data=table
    - data.path=orders.csv
    - data.target=returned
    - data.batch_size=8
    - model.hidden=[4]
    - model.embedding=1
    - trainer.max_epochs=4
    - threads=1
    - figures=false
    - seed=0,1
  job:
    name: train
    chdir: null
    override_dirname: ''
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys:
        - data
        - data.path
        - data.target
        - data.batch_size
        - model.hidden
        - model.embedding
        - trainer.max_epochs
        - threads
        - figures
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /project/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      data: table
      callbacks: default
      trainer: default
      scheduler: cosine
      optimizer: adamw_table
      model: mlp_table
      augment: none
      hydra: default
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: grid
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
engine: auto
monitor: null
threads: null
tf32: true
init_from: null
figures: true
augment: {}
model:
  _target_: mlplab.MLPModule
  hidden:
  - 256
  - 128
  width: null
  depth: null
  activation: relu
  dropout: 0.25
  norm: null
  init: default
  label_smoothing: 0.0
  class_weights: null
  embedding: 8
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  fused: true
scheduler:
  _target_: mlplab.model.optimizers.CosineDecay
  epochs: ${trainer.max_epochs}
  warmup_epochs: 0
trainer:
  max_epochs: 40
  accelerator: auto
  devices: 1
  precision: 32-true
  gradient_clip_val: null
  gradient_clip_algorithm: norm
callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    patience: 100
    min_delta: 0.0
data:
  _target_: mlplab.TableDataModule
  path: ???
  target: ???
  drop: []
  missing: []
  columns: null
  reader: null
  split_by_time: null
  split_by_group: null
  batch_size: 128
  split_seed: 0
  val_size: 0.15
  test_size: 0.15
  folds: null
  fold: 0
  task: null
