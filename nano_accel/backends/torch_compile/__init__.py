"""`torch.compile`: `compile=True`."""
