# Distributed data-parallel training. data.batch_size is per device.
defaults:
  - default

strategy: ddp
devices: auto # every GPU, or two CPU processes
