# augment=photos plus color jitter. Use photos instead if color distinguishes the classes.
defaults:
  - photos
  - _self_

brightness: 0.15 # maximum offset, for pixels in [0, 1]
contrast: 0.4 # scaled by a factor within 1 ± contrast
saturation: 0.5 # scaled by a factor within 1 ± saturation
