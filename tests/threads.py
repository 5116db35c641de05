"""Runs a block with a given number of PyTorch's threads."""

import contextlib

import torch


@contextlib.contextmanager
def using(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
