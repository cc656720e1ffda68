"""DataModules that keep whole data sets as tensors on the device, and augmentation."""
