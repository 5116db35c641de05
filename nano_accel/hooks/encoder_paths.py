"""Tells which of its inference paths an `nn.TransformerEncoder` in eval mode may take."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

from nano_accel.system import pytree, torch_private


def may_zero_padding(encoder: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> bool:
    """That path fails under autocast, and no other gives its zeros."""
    if type(encoder).forward is nn.TransformerEncoder.forward:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        if given.get("src_key_padding_mask") is None or given.get("mask") is not None:
            return False
    return getattr(encoder, "use_nested_tensor", False) and _only_infers(encoder, args, kwargs)


def is_all_fused(encoder: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> bool:
    """Then none of the user's code runs in it, so it may be run again if a fused layer fails."""
    if not _only_infers(encoder, args, kwargs) or torch_private.has_global_module_hooks():
        return False
    return all(getattr(layer, "activation_relu_or_gelu", 0) for layer in encoder.layers) and all(
        type(each).__module__.startswith("torch.nn.")
        and not (each.training or torch_private.module_hooks(each))
        for each in torch_private.submodules(encoder)
    )


def _only_infers(encoder: nn.TransformerEncoder, args: Any, kwargs: Any) -> bool:
    if not torch.is_grad_enabled():
        return True
    tensors = itertools.chain(pytree.operands(args, kwargs), encoder.layers[:1].parameters())
    return not any(each.requires_grad for each in tensors)
