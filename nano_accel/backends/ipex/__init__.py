"""Intel's extension for PyTorch: `use_ipex=True`."""
