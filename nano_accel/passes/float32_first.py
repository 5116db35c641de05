"""The torch functions that take bf16 or float16, and whose result goes wrong only later.

tests/passes/test_low_precision_samples.py finds those whose derivatives fail.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.hooks import encoder_paths
from nano_accel.hooks.calls import Args, Kwargs, whole_layer
from nano_accel.passes import retry
from nano_accel.system import pytree

# Says from a function's arguments whether it must run in float32.
Condition = Callable[[Args, Kwargs], bool]

LOW = torch.bfloat16, torch.float16
# Newer versions of PyTorch have a complex dtype for each of the two.
_LOW_COMPLEX = [
    getattr(torch, name) for name in ("complex32", "bcomplex32") if hasattr(torch, name)
]
WIDER = dict.fromkeys(LOW, torch.float32) | dict.fromkeys(_LOW_COMPLEX, torch.complex64)
_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}

# These would give a complex dtype that few functions take.
_COMPLEX = "view_as_complex complex polar"
_FAIL_IN_A_DERIVATIVE = (
    "addr addr_ i0 i0_ i0e i1 i1e pdist grid_sample grid_sampler grid_sampler_2d grid_sampler_3d "
    "lu lu_factor lu_factor_ex lu_solve pinv cholesky cholesky_ex cdist"
)
_DRAWS = "rand randn rand_like randn_like normal normal_ uniform_"
_PRODUCTS = "mm matmul __matmul__ __rmatmul__ addmm bmm mv linear spmm dsmm smm hspmm sampled_addmm"


def named(names: str) -> list[Any]:
    owners = torch, F, Tensor, torch.sparse, torch.linalg, torch.special
    return [getattr(own, name) for name in names.split() for own in owners if hasattr(own, name)]


def has_low_operand(args: Args, kwargs: Kwargs) -> bool:
    return any(each.dtype in WIDER for each in pytree.tensors((args, kwargs)))


def condition_for(function: Any) -> Condition | None:
    return _is_mixed_loss if retry.is_loss(function) else _CONDITIONS.get(function)


def _is_mixed_loss(args: Args, kwargs: Kwargs) -> bool:
    """Where autocast is on, it widens a loss's operands itself."""
    return not torch.is_autocast_enabled("cpu") and has_low_operand(args, kwargs)


def _draws_in_a_model(args: Args, kwargs: Kwargs) -> bool:
    """In a low precision it would draw other numbers, or leave the generator elsewhere."""
    return torch.is_autocast_enabled("cpu")


def _has_sparse_factor(args: Args, kwargs: Kwargs) -> bool:
    """Most sparse products lack a kernel for some gradient."""
    return not _SPARSE.isdisjoint([each.layout for each in pytree.operands(args, kwargs)])


def _has_bias_alone(args: Args, kwargs: Kwargs) -> bool:
    """A norm's backward takes the dtype of its statistics from the weight."""
    weight = args[2] if len(args) > 2 else kwargs.get("weight")
    return weight is None and (args[3] if len(args) > 3 else kwargs.get("bias")) is not None


def _reads_bits(args: Args, kwargs: Kwargs) -> bool:
    """`x.view(torch.int32)` expects those of a float32."""
    return type(args[-1]) is torch.dtype and args[-1].itemsize > 2 and args[0].dtype in LOW


def _normalises_a_distribution(args: Args, kwargs: Kwargs) -> bool:
    """It then checks that its weights add up to 1, within 1e-6."""
    if "keepdim" not in kwargs:
        return False
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("nano_accel.") and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("torch.distributions.")


def _cannot_run_again(args: Args, kwargs: Kwargs) -> bool:
    """For a whole layer. A compiled one can: Dynamo refuses a function before it runs any."""
    if isinstance(args[0], nn.TransformerEncoder):
        return encoder_paths.may_zero_padding(*args, **kwargs)
    return isinstance(args[0], torch.jit.ScriptModule)


_CONDITIONS: dict[Any, Condition] = {
    **dict.fromkeys(named(f"{_COMPLEX} {_FAIL_IN_A_DERIVATIVE}"), lambda args, kwargs: True),
    **dict.fromkeys(named(_DRAWS), _draws_in_a_model),
    **dict.fromkeys(named(_PRODUCTS), _has_sparse_factor),
    **dict.fromkeys(named("layer_norm native_layer_norm group_norm"), _has_bias_alone),
    Tensor.view: _reads_bits,
    Tensor.sum: _normalises_a_distribution,
    whole_layer: _cannot_run_again,
}
