"""Where pruned weights save work: in a layer's products, in its gradient, and in Adam's step."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn, optim

from nano_accel.ops import adam, csr
from nano_accel.ops.candidates import Candidates
from nano_accel.sparse.masked import Masked
from nano_accel.system import torch_private

_Offer = Callable[[Candidates, str, csr.Pruning], Candidates | None]
OFFERS: dict[str, _Offer] = {
    "matmul": csr.linear_candidates,
    "convolution": csr.convolution_candidates,
}


class _Backward(threading.local):
    # By their parameters' ids: the layers whose gradients this thread's backward pass will mask.
    layers: dict[int, Masked] = {}


_backward = _Backward()


@contextlib.contextmanager
def masking(layers: Iterable[Masked]) -> Iterator[None]:
    """Around a run of autograd after which the gradients of `layers`, and no others, are masked."""
    before = _backward.layers
    try:
        _backward.layers = {id(masked.parameter): masked for masked in layers}
        yield
    finally:
        _backward.layers = before


@contextlib.contextmanager
def skipping_pruned(optimizer: optim.Optimizer, layers: list[Masked]) -> Iterator[None]:
    """Around a step. Nothing but our kernel may write to the weights in it, so it has no hooks."""
    is_usual = type(optimizer) in (optim.Adam, optim.AdamW)
    is_usual = is_usual and not hasattr(optimizer, "state_names_to_sparsify")
    if not is_usual or torch_private.has_step_hooks(optimizer):
        layers = []
    offered = [
        (masked, parameter)
        for masked in layers
        if not _has_dense_state(optimizer, parameter := masked.parameter)
    ]
    try:
        for masked, parameter in offered:
            adam.offer_mask(parameter, masked.mask)
        yield
    finally:
        used = [masked for masked, parameter in offered if adam.withdraw_mask(parameter)]
    for masked in used:
        masked.note_zeroed()


def _has_dense_state(optimizer: optim.Optimizer, parameter: Tensor) -> bool:
    """Or state that our kernel does not know, and so would not zero."""
    state = optimizer.state.get(parameter, {})
    is_known = state.keys() <= {"step", "exp_avg", "exp_avg_sq"}
    return not is_known or any(getattr(each, "requires_dense", False) for each in state.values())


class Layers:
    """The masked layers of a call. It keeps none of them alive."""

    def __init__(self, is_alone: bool) -> None:
        # An all-reduce changes a gradient past its version, so among workers it is masked again.
        self._is_alone = is_alone
        self._known: weakref.WeakValueDictionary[int, Masked] = weakref.WeakValueDictionary()

    def add(self, layers: Iterable[Masked]) -> None:
        self._known.update({id(masked.parameter): masked for masked in layers})

    def refine(self, offer: _Offer, dense: Candidates, fastest: str) -> Candidates | None:
        weight = dense.operands[1]
        parameter = _parameter_of(weight)
        masked = self._known.get(id(parameter))
        if masked is None or masked.parameter is not parameter or not masked.has_mask():
            return None
        if not csr.is_worth(density := masked.density):
            return None
        if not _leads_straight_to(weight, parameter):
            return offer(dense, fastest, csr.Pruning(density))

        def mask_now() -> Tensor | None:
            own = _backward.layers.get(id(parameter))
            if own is None or own.keeps_dense or _is_watched(parameter) or _is_watched(weight):
                return None
            return _mask_of(weight, own)

        def on_masked(gradient: Tensor) -> None:
            if self._is_alone:
                _backward.layers[id(parameter)].note_masked(gradient)

        pruning = csr.Pruning(density, _mask_of(weight, masked), mask_now, on_masked)
        return offer(dense, fastest, pruning)


def _parameter_of(weight: Tensor) -> Tensor:
    """The weight, or what it is a view of. In a worker, a parameter is itself a view."""
    base = torch_private.base_of(weight)
    if base is None or isinstance(weight, nn.Parameter):
        return weight
    source = _source_of(weight)
    return source if source is not None and torch_private.base_of(source) is base else base


def _source_of(view: Tensor) -> Tensor | None:
    """The leaf to which its gradient goes next."""
    node = view.grad_fn
    return None if node is None else getattr(node.next_functions[0][0], "variable", None)


def _leads_straight_to(weight: Tensor, parameter: Tensor) -> bool:
    """A view between the two might have hooks, which can't be seen from here."""
    return parameter.is_leaf and (weight is parameter or _source_of(weight) is parameter)


def _is_watched(tensor: Tensor) -> bool:
    return tensor.retains_grad or any(torch_private.tensor_hooks(tensor))


def _mask_of(weight: Tensor, masked: Masked) -> Tensor | None:
    """The view of the mask that `weight` is of the parameter."""
    parameter, mask = masked.parameter, masked.mask
    if mask.dtype is not torch.bool or not mask.is_cpu or mask.shape != parameter.shape:
        return None
    if not (mask.is_contiguous() and parameter.is_contiguous()):
        return None
    offset = mask.storage_offset() + weight.storage_offset() - parameter.storage_offset()
    return mask.as_strided(weight.shape, weight.stride(), offset)
