"""Loads Intel's oneCCL backend for torch.distributed, where its bindings are installed."""

from __future__ import annotations

import importlib

import torch

from nano_accel.errors import ConfigError

_BINDINGS = "oneccl_bindings_for_pytorch"


def require() -> None:
    """Importing the bindings is what registers the "ccl" backend with PyTorch."""
    try:
        importlib.import_module(_BINDINGS)
    except Exception as error:  # a build for another torch fails in all sorts of ways
        raise ConfigError(
            f'process_group_backend="ccl" needs {_BINDINGS}, which does not import here '
            f"({type(error).__name__}: {error}).\nInstall Intel's oneccl_bind_pt for torch "
            f"{torch.__version__}, or leave the flag out to use shared memory and gloo."
        ) from error
