# Horizontal flips and a stronger affine transform. Use affine if orientation matters, as for letters.
defaults:
  - affine
  - _self_

rotation: 15
shift: 0.12
zoom: 0.25
horizontal_flip: true
fill: reflect
