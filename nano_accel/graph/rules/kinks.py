"""Asks the installed PyTorch what a piecewise function does where its pieces meet.

Releases differ: at a bound, `clamp`'s gradient is 1 in some and 0 in others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nano_accel.graph.rules.signature import Site
from nano_accel.ir.expression import Expression, load
from nano_accel.ops.pointwise import Pointwise

Build = Callable[..., Expression]
# Those that no argument names.
_KINKS = 0, -1, 1, -3, 3, 6
# PyTorch's vector code is the one to agree with, and its scalar code takes what is left over.
_LANES = 64


def agreeing(builds: Sequence[Build], site: Site) -> Build | None:
    """The first that has the values and gradients of the site's function."""
    if len(site.tensors) > 1 or not site.args or site.args[0] is not site.tensors[0]:
        return None
    call = site.function, site.args[1:], tuple(site.kwargs.items())
    return next((each for each in builds if _agrees(each, *call)), None)


@functools.lru_cache(maxsize=1024)
def _agrees(build: Build, function: Any, args: Any, named: Any) -> bool:
    kwargs = dict(named)
    kinks = *_KINKS, *(each for each in (*args, *kwargs.values()) if type(each) in (int, float))
    points = [kink + step for kink in kinks for step in (-0.25, 0, 0.25)] + [-math.inf, math.inf]
    x = torch.tensor(points * _LANES, dtype=torch.float32, device="cpu", requires_grad=True)
    ones = torch.ones_like(x)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
        expected = function(x.clone(), *args, **kwargs)
    kwargs.pop("inplace", None)
    with torch.no_grad():
        slopes = expected.grad_fn(ones)  # a backward pass would compute what has been recorded
        kernel = Pointwise(build(load(0), *args, **kwargs), x.shape, [0])
        forward = kernel.forward([x], None, True)
        (found,) = kernel.backward([x], (), forward.state, ones, (True,), None)
        assert found is not None
        finite = expected.isfinite()
        pairs = (forward.output, expected), (found[finite], slopes[finite])
        return all(torch.allclose(*pair, atol=1e-6, equal_nan=True) for pair in pairs)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()
