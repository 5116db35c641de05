"""Implementations of `nn.LSTM`, without a projection."""

from __future__ import annotations

from typing import Any

import torch

from nano_accel.ops import recurrent
from nano_accel.ops.candidates import Candidates, Operator, gemm_dtype
from nano_accel.system import cpus

_FEWEST_MACS = 1 << 17


def candidates(*arguments: Any, **keywords: Any) -> Candidates | None:
    call = None if keywords else recurrent.parsed(recurrent.LSTM, arguments)
    if call is None or (dtype := gemm_dtype(*call.tensors)) is None:
        return None
    if call.batch_sizes is not None:
        # oneDNN has no packed form. Plain's loop is slow at any size, and mixes dtypes in autocast.
        is_mixed = torch.is_autocast_enabled("cpu")
        return None if is_mixed else recurrent.candidates_for(call, dtype, lowers=False)
    if 4 * call.width * call.steps * call.batch * min(call.width, call.inputs) < _FEWEST_MACS:
        return None
    found = recurrent.candidates_for(call, dtype, lowers=True)
    if dtype is torch.bfloat16 and not cpus.has_native(dtype):  # oneDNN may refuse it
        return found._replace(implementations={"ours": found.implementations["ours"]})
    return found


OPERATORS = [
    Operator(
        "lstm",
        torch.lstm,
        candidates,
        "LSTMs run in the faster of PyTorch's kernel and our own",
    ),
]
