defaults:
  - tpe

sampler: random
round_size: 32
