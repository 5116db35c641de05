"""Sets the pruned places of a tensor to 0, by selection, so that a NaN there vanishes."""

from __future__ import annotations

import torch
from torch import Tensor

from nano_accel.system import native_library, torch_private

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Below this, a kernel call costs more than it saves.
_FEWEST_VALUES = 1 << 12


def zero(tensor: Tensor, mask: Tensor) -> bool:
    """False if `tensor` is known to have been 0 already wherever `mask` is false."""
    tensor, mask = tensor.detach(), mask.to(tensor.device)
    kind = _INTEGERS.get(tensor.element_size())
    if kind is None or tensor.is_conj():
        tensor.masked_fill_(~mask, 0)
    elif _kernel_takes(tensor, mask):
        if not native_library.call(
            "apply_mask", tensor, mask, tensor.numel(), tensor.element_size()
        ):
            return False
        torch.autograd.graph.increment_version(tensor)
    else:  # several times faster than `masked_fill_`, which branches on each element
        tensor.view(kind).mul_(mask.view(torch.uint8))
    return True


def _kernel_takes(tensor: Tensor, mask: Tensor) -> bool:
    """It walks raw memory, so both must be laid out alike and without gaps."""
    if tensor.numel() < _FEWEST_VALUES or not tensor.is_cpu or mask.dtype is not torch.bool:
        return False
    if tensor.shape != mask.shape or not all(map(torch_private.has_memory, (tensor, mask))):
        return False
    layout = torch.contiguous_format if tensor.is_contiguous() else torch.channels_last
    alike = all(each.is_contiguous(memory_format=layout) for each in (tensor, mask))
    return alike and not torch_private.is_observed() and native_library.loaded() is not None
