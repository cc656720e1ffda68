"""The network, the LightningModule and the tasks. Start with mlp.py and module.py."""
