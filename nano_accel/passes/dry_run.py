"""Dry runs: times a model's forward and backward in each implementation, and leaves no trace."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nano_accel.autotune import magnitude, timer
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.passes.trial import Surroundings, is_dense
from nano_accel.system import pytree, torch_private

Implementation = Callable[[Args, Kwargs], Any]


def described(module: nn.Module, inputs: Iterable[Tensor]) -> str:
    """A short name for the model's structure and the size of its inputs."""
    layers = [type(layer).__name__ for layer in module.modules()]
    shapes = [(*p.shape, p.requires_grad) for p in module.parameters()]
    sizes = [magnitude(tensor.numel()) for tensor in inputs]
    digest = hashlib.sha256(repr((layers, shapes, sizes)).encode()).hexdigest()[:12]
    return f"{type(module).__name__:.40} {digest}"


def times(
    module: nn.Module, args: Args, kwargs: Kwargs, implementations: Mapping[str, Implementation]
) -> dict[str, float]:
    """The seconds that each implementation takes. It raises what the model raises."""
    surroundings = Surroundings(module, args, kwargs)
    weights = [p for p in module.parameters() if p.requires_grad]
    if any(any(torch_private.tensor_hooks(weight)) for weight in weights):
        weights = []  # a hook may step an optimizer

    def step(run: Implementation) -> None:
        output = run(*pytree.map_tensors(_copy, (args, kwargs)))
        timer.differentiate(pytree.tensors(output, objects=True), weights)

    # The journal is too slow to time under. One run shows it what the model writes to.
    with surroundings.trial(), surroundings.journal():
        own_args, own_kwargs = pytree.map_tensors(_copy, (args, kwargs))
        torch_private.own_call(module)(*own_args, **own_kwargs)
    steps = {name: functools.partial(step, run) for name, run in implementations.items()}
    return timer.times(steps, around=surroundings.trial)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if is_dense(tensor) else tensor.detach()
