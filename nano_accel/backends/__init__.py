"""Other projects' optimizers, behind their flags."""
