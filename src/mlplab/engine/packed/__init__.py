"""The packed engine: a training loop that interleaves many trials in one process, with CUDA graphs on a GPU."""
