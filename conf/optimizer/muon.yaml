_target_: mlplab.model.muon.Muon
lr: 0.02 # for all weight matrices but the last
adam_lr: 1e-3 # for the other parameters, which AdamW trains
weight_decay: 0.01
momentum: 0.95
nesterov: true
betas: [0.9, 0.95] # for AdamW
