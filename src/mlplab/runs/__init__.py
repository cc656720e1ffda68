"""Run directories: their results, checkpoints, TensorBoard events and locks, and the ranking of trials."""
