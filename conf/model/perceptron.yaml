# A linear layer and a step function. experiment=perceptron adds the per-example SGD of Rosenblatt's rule.
_target_: mlplab.model.perceptron.Perceptron
