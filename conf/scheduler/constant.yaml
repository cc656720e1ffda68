# The learning rate stays at optimizer.lr.
