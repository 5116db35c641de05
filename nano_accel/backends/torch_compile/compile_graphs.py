"""A `torch.compile` backend whose graphs must earn the right to run."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel.hooks import patches
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.system import aliases, torch_private
from nano_accel.system.patching import patched


class Unfit(Exception):
    """A graph has stopped before doing anything, so the block can still run uncompiled."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Graph:
    """One trace of a block. Dynamo's guards make another when the block would behave otherwise."""

    # Asked before each run, with the graph's inputs.
    admits: Callable[[Graph, Args], bool]

    def __init__(self, traced: torch.fx.GraphModule, inputs: list[Any], exact: bool) -> None:
        self._traced = traced
        # RNG calls run in PyTorch's own kernels, and a dropout mask follows its input's layout.
        drops = any("dropout" in str(node.target) for node in traced.graph.nodes)
        options = {"fallback_random": exact} | ({"layout_optimization": False} if drops else {})
        self._compiled = torch_private.inductor(traced, inputs, **options)
        self._has_plain_rng: bool | None = None

    def __call__(self, *inputs: Any) -> Any:
        if not Graph.admits(self, inputs):
            raise Unfit(self)
        return self._compiled(*inputs)

    def draws_alike(self, inputs: Args) -> bool:
        """Whether its RNG calls are the uncompiled code's. That is tried once, on copies."""
        if self._has_plain_rng is None:
            state, outputs = _trial(self._traced, inputs)
            self._has_plain_rng = torch.equal(state, torch.get_rng_state())  # it has no RNG call
            if not self._has_plain_rng:
                own_state, own = _trial(self._compiled, inputs)
                self._has_plain_rng = torch.equal(state, own_state) and all(
                    map(_is_near, outputs, own)
                )
        return self._has_plain_rng


def _copy_of(function: Any) -> Any:
    """The same function with a code object of its own, by which Dynamo goes."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def _whole_call(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return module.forward(*args, **kwargs)


@functools.lru_cache(maxsize=512)
def compiled(architecture: str, exact: bool) -> Callable[[nn.Module, Args, Kwargs], Any]:
    """Equal blocks share their graphs, as do later calls, and nothing is kept on the model."""

    def backend(traced: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graph = Graph(traced, inputs, exact)
        return lambda *inputs: graph(*inputs)

    # One graph, so that a failure to compile comes before any of the block's effects.
    return torch.compile(_copy_of(_whole_call), backend=backend, fullgraph=True)


@contextlib.contextmanager
def admitting(admits: Callable[[Graph, Args], bool]) -> Iterator[None]:
    # The first compilation turns off the argument checks of `torch.distributions` for good.
    with (
        patched(Graph, "admits", admits),
        patches.keep(torch_private.DISTRIBUTION_CHECKS),
        torch_private.repeatable_backward(),
    ):
        yield


def _trial(run: Callable[..., Any], inputs: Args) -> tuple[Tensor, Any]:
    def fresh(tensor: Tensor) -> Tensor:
        # With the very strides that the graph was compiled for, which `clone` may not keep.
        extent = aliases.extent(tensor.shape, tensor.stride()) if tensor.numel() else 0
        memory = tensor.as_strided([extent], [1]).clone()
        return memory.as_strided(tensor.shape, tensor.stride())

    copies = [fresh(x) if isinstance(x, Tensor) else x for x in inputs]
    with torch.random.fork_rng(devices=()):
        outputs = run(*copies)
        return torch.get_rng_state(), outputs


def _is_near(plain: Any, compiled: Any) -> bool:
    """Loose enough for bf16's rounding. Other random numbers differ by far more."""
    if not isinstance(plain, Tensor):
        return True
    plain, compiled = (tensor.detach().double().nan_to_num(0, 0, 0) for tensor in (plain, compiled))
    tolerance = 0.03 if torch.is_autocast_enabled("cpu") else 1e-3
    return bool((plain - compiled).norm() <= tolerance * plain.norm())
