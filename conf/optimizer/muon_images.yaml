# The Muon defaults of data=image_folder.
defaults:
  - muon
  - _self_

weight_decay: 0.1
