# An affine transform plus elastic distortion, tuned for handwriting.
defaults:
  - affine
  - _self_

rotation: 12
zoom: 0.15
fill: constant
elastic: 0.038 # typical displacement; Simard's alpha = 36 at 28 pixels
smoothness: 0.196 # sigma of the Gaussian blur; 5.5 at 28 pixels
