"""Computes deferred tensors before they reach code that no torch function mode can see into."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from nano_accel.graph import deferred
from nano_accel.graph.deferred import Deferred
from nano_accel.hooks import patches, seats
from nano_accel.system import native_library, pytree, torch_private


def _before_apply(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def unwrap(args: Any) -> Any:
        for each in args:
            if type(each) is Deferred:
                deferred.resolved(each)
        return plain(args)

    return unwrap


def _before_call(plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        deferred.resolve(pytree.tensors((args, kwargs)))
        _settle()  # it may write to what a deferred call reads
        return plain(*args, **kwargs)

    return call


def _before_start(plain: Callable[..., Any]) -> Callable[..., Any]:
    def start(*args: Any, **kwargs: Any) -> Any:
        _settle()
        return plain(*args, **kwargs)

    torch_private.hide_from_dynamo(start)
    return start


def _before_compiled(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def start(callback: Any) -> Any:
        if callback is not None:  # None is how PyTorch turns compiling off for a function
            _settle()
        return plain(callback)

    torch_private.hide_from_dynamo(start)
    return start


def _settle() -> None:
    if not torch.compiler.is_dynamo_compiling() and (hooks := seats.local.seat.hooks) is not None:
        hooks.settle()


_PATCHES = [
    patches.shared(torch_private.APPLY_ARGUMENTS, _before_apply),
    *(patches.shared(name, _before_call) for name in torch_private.HIDDEN_CALLS),
    *(patches.shared(name, _before_start) for name in torch_private.TRANSFORM_STARTS),
]
_OF_DYNAMO = patches.shared(torch_private.COMPILED_START, _before_compiled)


class Barriers(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._covers_dynamo = False
        for patch in _PATCHES:
            self.enter_context(patch.held())

    def lacks_dynamo(self) -> bool:
        """Importing it takes a second, so it is patched only once something else has."""
        return not self._covers_dynamo and torch_private.has_dynamo()

    def cover_dynamo(self) -> None:
        self.enter_context(_OF_DYNAMO.held())
        self._covers_dynamo = True


def obstacle() -> str | None:
    """Why nothing may be deferred in this process."""
    return _obstacle(native_library.call("objects_loaded"))


@functools.lru_cache(maxsize=1)
def _obstacle(objects_loaded: int) -> str | None:
    if extension := native_library.call("tensor_extension"):
        return (
            f"{extension.decode(errors='replace')} can read a tensor's memory past PyTorch's hooks"
        )
    return None if _sees_apply() else "this version of PyTorch applies custom functions unseen"


@functools.cache
def _sees_apply() -> bool:
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: None)

    class Seen(Exception):
        def resolve(self) -> None:
            raise self

    source: Any = Seen()
    try:
        with _PATCHES[0].held(), torch_private.unobserved():
            Probe.apply(
                deferred.placeholder_for(source, 0, deferred.Meta((1,), (1,), torch.float32, False))
            )
    except Seen:
        return True
    return False
