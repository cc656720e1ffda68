"""Image data: discovery finds the files, decoding and cache produce tensors, and datamodule splits them."""
