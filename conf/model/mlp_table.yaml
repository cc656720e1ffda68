# The MLP defaults of data=table. docs/table-accuracy.md has the ablations.
defaults:
  - mlp
  - _self_

hidden: [128, 128]
dropout: 0.15
ema: 0.99
embedding: 4 # learned features per numeric column; 0 disables them
bins: 48 # quantile bins of the piecewise-linear features; 0 uses periodic features
decorrelate: true # decorrelate the numeric columns and soft-clip outliers
input_scale: true # a learned scale per input
code_rate: 0.2 # learning-rate multiplier for embeddings of high-cardinality categories
