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
    - seed=1
  job:
    name: train
    chdir: null
    override_dirname: seed=1
    id: '1'
    num: 1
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
    output_dir: /project/sweep/1_seed=1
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
