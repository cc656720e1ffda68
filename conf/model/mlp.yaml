_target_: mlplab.MLPModule
hidden: [256, 128] # [] is a linear model
width: null # sets hidden to `depth` layers of `width` units, for searches
depth: null
activation: relu # a name or class path, or a list with one per hidden layer
dropout: 0.0
input_noise: null # standard deviation of Gaussian noise added to the standardized inputs in training
norm: null # batch, layer, or a class path such as torch.nn.RMSNorm
init: default # torch's default, or he, glorot, lecun, orthogonal, zeros
whiten: null # number of whitened principal components to use as input, such as 256
mirror: false # average the outputs for an image and its horizontal flip in evaluation and prediction
residual: false # one pre-norm residual block per hidden width; the first is also the width of the residual stream
parametrization: standard # or mup, which keeps the best optimizer.lr constant across widths
base_width: 256 # the width at which mup equals standard
label_smoothing: 0.0
class_weights: null # balanced, or a list with one weight per class
task: null # a custom Task class, such as my_tasks.Poisson; null infers it from the data
ema: null # decay of a moving average of the weights, such as 0.999; the average is validated and saved
