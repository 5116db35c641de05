"""Computes deferred tensors before they reach code that no torch function mode can see into."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from nano_accel.graph import deferred
from nano_accel.hooks import patches, seats
from nano_accel.system import interrupts, native_library, operating_system, pytree, torch_private
from nano_accel.system.patching import Shared, patched

# Each computes all that one thread's model calls have deferred.
_settlers: set[Callable[[], None]] = set()
_trusted: bytes | None = None
_EXPORT = torch.utils.dlpack.to_dlpack


def _before_apply(_: Any) -> property:
    """`apply` itself may have been bound long ago, but it always looks this attribute up."""
    name, function = torch_private.FIRST_OF_APPLY, torch.autograd.Function
    default = getattr(function, name)

    def get(kind: type) -> Any:
        if kind.__module__.startswith("nano_accel."):
            return default
        if issubclass(kind, function):
            _settle()
        for base in kind.__mro__:
            if (found := base.__dict__.get(name, own)) is not own:
                return found.__get__(None, kind) if hasattr(type(found), "__get__") else found
        raise AttributeError(name)

    def change(kind: type, *value: Any) -> None:
        with patched(type(function), name, None):
            (setattr if value else delattr)(kind, name, *value)

    torch_private.hide_from_dynamo(get)
    own = property(get, change, change)
    return own


def _before_call(plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        deferred.resolve(pytree.tensors((args, kwargs)))
        _settle()  # it may write to what a deferred call reads
        return plain(*args, **kwargs)

    return call


class _BeforeUse:
    """Stands for an attribute of `Tensor` that calls no operator, for where no mode is in force.

    The class still gives the plain one, by which modes and subclasses know it.
    """

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        if tensor is None:
            return self._plain
        return self._plain.__get__(deferred.resolved(tensor), kind)


class _BeforeAssignment(_BeforeUse):
    def __set__(self, tensor: Any, value: Any) -> None:
        deferred.resolve((tensor, value))
        self._plain.__set__(tensor, value)


def _before_class_change(is_method: bool, plain: Callable[..., Any]) -> Any:
    def change(*args: Any, **kwargs: Any) -> Any:
        deferred.resolve((*args, *kwargs.values()) if kwargs else args)
        if (hooks := seats.local.seat.hooks) and hooks.plans and hooks.plans.step:
            hooks.settle()  # the new tensor needs the old one's history
        return plain(*args, **kwargs)

    torch_private.hide_from_dynamo(change)
    return change if is_method else staticmethod(change)


@contextlib.contextmanager
def _before_imported_export() -> Iterator[None]:
    """After `from torch.utils.dlpack import to_dlpack`, a module does not look it up in torch."""
    with contextlib.ExitStack() as undo:
        for module, name in _names_of_export(sys.getrefcount(_EXPORT)):
            if vars(module).get(name) is _EXPORT:
                undo.enter_context(patched(module, name, _before_call(_EXPORT)))
        yield


@functools.lru_cache(maxsize=1)
def _names_of_export(references: int) -> list[tuple[types.ModuleType, str]]:
    """The search takes milliseconds, so it is repeated only if the count of references differs."""
    return [
        (module, name)
        for path, module in sys.modules.copy().items()
        if type(module) is types.ModuleType
        and path.partition(".")[0] not in ("torch", "nano_accel")
        for name, value in vars(module).copy().items()
        if value is _EXPORT
    ]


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
    if not torch.compiler.is_dynamo_compiling():
        hooks = seats.local.seat.hooks
        if hooks is not None:
            if hooks.plans is not None:
                hooks.plans.passes_unseen()
            return hooks.settle()
        # A thread that has no call of its own may have been handed any call's tensors.
        for settle in [*_settlers]:
            settle()


_PATCHES = [
    Shared(_before_imported_export),
    patches.shared(torch_private.ON_APPLY, _before_apply),
    *(patches.shared(name, _before_call) for name in torch_private.HIDDEN_CALLS),
    *(patches.shared(name, _before_start) for name in torch_private.TRANSFORM_STARTS),
    patches.shared(torch_private.CHECKPOINT_START, _before_start),
    *(
        patches.shared(name, functools.partial(_before_class_change, name.endswith("as_subclass")))
        for name in torch_private.CLASS_CHANGES
    ),
    *(patches.shared(name, _BeforeUse) for name in patches.WITHOUT_OPERATORS),
    patches.shared("Tensor.data", _BeforeAssignment),
    # A new thread's start settles too, in `hooks.seats`. This one may be running already.
    Shared(lambda: patched(ThreadPoolExecutor, "submit", _before_start(ThreadPoolExecutor.submit))),
]
operating_system.after_fork(_settlers.clear)
_OF_DYNAMO = patches.shared(torch_private.COMPILED_START, _before_compiled)


class Barriers(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._covers_dynamo = False
        for patch in _PATCHES:
            self.enter_context(patch.held())

    def update(self) -> None:
        """Importing Dynamo takes a second, so it is patched only once something else has."""
        if not self._covers_dynamo and torch_private.has_dynamo():
            interrupts.held(self._cover_dynamo)

    def _cover_dynamo(self) -> None:
        self.enter_context(_OF_DYNAMO.held())
        self._covers_dynamo = True


@contextlib.contextmanager
def guarded(settle: Callable[[], None]) -> Iterator[None]:
    """Inside, a thread that has no call of its own settles this one too."""
    try:
        _settlers.add(settle)
        yield
    finally:
        _settlers.discard(settle)


def trust(folder: str) -> None:
    """Of an extension that we have loaded ourselves, and never hand a deferred tensor."""
    global _trusted
    _trusted = os.fsencode(os.path.join(folder, ""))


def obstacle() -> str | None:
    """Why nothing may be deferred in this process."""
    return _obstacle(native_library.call("objects_loaded"), _trusted)


@functools.lru_cache(maxsize=1)
def _obstacle(objects_loaded: int, trusted: bytes | None) -> str | None:
    if extension := native_library.call("tensor_extension", trusted):
        return (
            f"{extension.decode(errors='replace')} can read a tensor's memory past PyTorch's hooks"
        )
    return None if _sees_apply() else "this version of PyTorch applies custom functions unseen"


@functools.cache
def _sees_apply() -> bool:
    """Whether `apply` looks the attribute up before it looks at its arguments."""
    with torch.inference_mode(False):
        x = torch.ones((), dtype=torch.float32, device="cpu")

    class Watching(type(torch.autograd.Function)):  # type: ignore[misc]
        def __getattribute__(cls, name: str) -> Any:
            if name == torch_private.FIRST_OF_APPLY:
                x.requires_grad_()
            return super().__getattribute__(name)

    class Probe(torch.autograd.Function, metaclass=Watching):
        forward = staticmethod(lambda ctx, x: x + 1)

    with torch_private.unobserved(), torch.inference_mode(False), torch.enable_grad():
        return Probe.apply(x.requires_grad_(False)).requires_grad
