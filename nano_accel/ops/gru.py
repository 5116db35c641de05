"""Implementations of `nn.GRU`."""

from __future__ import annotations

from typing import Any

import torch

from nano_accel.ops import recurrent
from nano_accel.ops.candidates import Candidates, Operator, gemm_dtype

# Plain makes a dozen calls for each step, so the steps decide, and not the size.
_FEWEST_STEPS = 2


def candidates(*arguments: Any, **keywords: Any) -> Candidates | None:
    call = None if keywords else recurrent.parsed(recurrent.GRU, arguments)
    if call is None or call.steps < _FEWEST_STEPS or gemm_dtype(*call.tensors) is None:
        return None
    _, state, *weights = call.tensors
    if not all(weight.is_contiguous() for weight in weights):  # plain's gradient has their strides
        return None
    # Autocast lowers only the products in plain, so its result has the state's dtype.
    return recurrent.candidates_for(call, state.dtype, lowers=False)


OPERATORS = [
    Operator(
        "gru",
        torch.gru,
        candidates,
        "GRUs run in the faster of PyTorch's loop and our own kernel",
    ),
]
