"""Whole-batch mode, which runs the function in every worker, for tests that read no loader."""

import functools
import warnings

import oracle
import torch
from torch.utils.data import DataLoader

from nano_accel import NanoAccelWarning, accelerate, rank, world_size


def in_workers(function=None, /, **flags):
    """`accelerate`, in two workers by default, with the loader that this mode insists on.

    Nothing reads that loader, so all the workers go on from the caller's random state.
    """
    if function is None:
        return functools.partial(in_workers, **flags)
    loader = DataLoader(())

    @functools.wraps(function)
    def with_a_loader(*args, **kwargs):
        assert loader is not None
        return function(*args, **kwargs)

    usual = {"num_processes": 2, "split_batches": False, "auto_lr": False}
    return accelerate(with_a_loader, **usual | flags)


def own(batch):
    """This worker's rows. The shares are equal, so the mean of their means is the batch's."""
    assert len(batch) % world_size() == 0
    return batch[rank() :: world_size()]


def check(make, workers=2, *, warns=False, dtype=torch.float64, tolerance=1e-9, **flags):
    """Compares `function(*args)`, both from `make()`, with the plain call. Gives the report."""
    expected, _ = oracle.outcome(make, lambda function: function, dtype)
    with warnings.catch_warnings():
        if not warns:
            warnings.simplefilter("error", NanoAccelWarning)
        actual, wrapped = oracle.outcome(make, in_workers(num_processes=workers, **flags), dtype)
    oracle.assert_same(actual, expected, tolerance)
    return wrapped.report
