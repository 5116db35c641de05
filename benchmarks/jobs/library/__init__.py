"""Sixteen jobs that go through real libraries. `make install-library` builds their environment.

A job's module makes its data, and has a `train()` that gives the numbers to compare with plain's.
Each run is in a fork that is made after the import, so the import must not start torch's threads.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable

import psutil


def load(name: str) -> Callable[[], list[float]]:
    require_no_network()
    return importlib.import_module(f"{__name__}.{name}").train


def require_no_network() -> None:
    """Some of the libraries call home, even on import."""
    if up := [name for name, link in psutil.net_if_stats().items() if link.isup and name != "lo"]:
        raise RuntimeError(f"A library job needs `unshare --net`, but {up[0]} is up.")
