# A random affine transform per training image. Lengths are fractions of the image side.
_target_: mlplab.data.augment.Warp
rotation: 10 # maximum degrees in either direction
shift: 0.05
shear: 0 # degrees
zoom: 0.1 # sampled independently for width and height
horizontal_flip: false
vertical_flip: false
fill: nearest # padding mode: nearest, reflect or constant (black)
