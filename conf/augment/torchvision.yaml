# torchvision v2 transforms, sampled per image. Slower than affine; runs on the Trainer.
_target_: mlplab.data.augment.PerImage
_convert_: all
transforms: # each receives one float image in [0, 1], so omit ToTensor and Normalize
  - _target_: torchvision.transforms.v2.RandomAffine
    degrees: 10
    translate: [0.05, 0.05]
    interpolation: 2 # bilinear
  - _target_: torchvision.transforms.v2.ColorJitter
    brightness: 0.2
    contrast: 0.2
