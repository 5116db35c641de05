"""Intercepts calls of the user's models, and the torch functions that run inside them."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from nano_accel.hooks.chain import Chain
from nano_accel.system import interrupts, pytree, torch_private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A wrapper gets the next in line first: wrapper(proceed, module or function, args, kwargs).
Proceed = Callable[[Any, Args, Kwargs], Any]
Wrapper = Callable[[Proceed, Any, Args, Kwargs], Any]


def may_run_again() -> bool:
    """Whether this code may be run again during backward, where nothing is intercepted."""
    return torch_private.saved_tensors_are_hooked() or torch_private.in_custom_function()


def can_replace() -> bool:
    """Whether a torch function may run in a kernel or a layout that is not PyTorch's choice."""
    transformed = torch_private.in_functional_transform() or torch_private.in_forward_mode()
    return not (transformed or may_run_again() or torch_private.is_observed())


class WeakTensorSet:
    """A set of tensors that neither keeps them alive nor leaves anything on them."""

    def __init__(self) -> None:
        self._known: dict[int, weakref.ref[Tensor]] = {}

    def add(self, tensor: Tensor) -> None:
        self._known[id(tensor)] = weakref.ref(tensor)

    def discard(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def __contains__(self, tensor: object) -> bool:
        reference = self._known.get(id(tensor))
        return reference is not None and reference() is tensor

    def __iter__(self) -> Iterator[Tensor]:
        alive = [reference() for reference in self._known.values()]
        return (tensor for tensor in alive if tensor is not None)


class _Functions(torch_private.FunctionMode):
    def __init__(self, wrappers: Chain[Wrapper]) -> None:
        self._run = wrappers.around(lambda function, args, kwargs: function(*args, **kwargs))

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._run(function, args, kwargs or {})


class Calls:
    """The wrappers in `models` see each outermost call of a model, or of one of its layers.

    While one runs it may add to `functions`, which then see every torch function in that call.
    """

    def __init__(self) -> None:
        self.models: Chain[Wrapper] = Chain()
        self.functions: Chain[Wrapper] = Chain()
        # For a torch function, what gives its candidate implementations.
        self.kernels: dict[Any, Callable[..., Any]] = {}
        # Runs a model or a layer at any depth, also in checks, which go past `models`.
        self.layer: Proceed = _own_call
        # Is told of a model call that runs as in plain, because of a tensor on this device.
        self.on_other_device: Callable[[nn.Module, torch.device], None] = lambda *_: None
        self.inside = False
        self._compiled: set[nn.Module] = set()
        self._thread = threading.get_ident()

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Calls `module` past the wrappers, with the current `functions` in force."""
        before, self.inside = self.inside, True
        try:
            if module in self._compiled:
                return _own_call(module, args, kwargs)
            if not self.functions:
                return self.layer(module, args, kwargs)
            mode = _Functions(self.functions)
            try:
                try:
                    mode.__enter__()
                    return self._inner(module, args, kwargs)
                finally:
                    torch_private.remove_function_mode(mode)
            except BaseException as error:
                interrupts.close_cut_contexts(error)  # one of PyTorch's would put the mode back
                torch_private.remove_function_mode(mode)  # the first try may have been cut short
                raise
        finally:
            self.inside = before

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def is_compiled(self, module: nn.Module) -> bool:
        """Whether it holds compiled or scripted code, whose functions can't be intercepted."""
        return module in self._compiled

    def in_backward(self, proceed: Callable[[Any], Any], request: Any) -> Any:
        """Layers that checkpointing runs again during backward are not model calls."""
        before, self.inside = self.inside, True
        try:
            return proceed(request)
        finally:
            self.inside = before

    @contextlib.contextmanager
    def installed(self, roots: Sequence[nn.Module]) -> Iterator[None]:
        modules = dict.fromkeys(m for root in roots for m in root.modules() if self.models)
        slot = torch_private.CALL_SLOT
        compiled = {m for m in modules if vars(m).get(slot) or torch_private.is_compiled(m)}
        if compiled:
            self._compiled = {m for m in modules if not compiled.isdisjoint(m.modules())}
        untouched = {inner for module in compiled for inner in module.modules()}
        hooked = [module for module in modules if module not in untouched]
        self._outermost = self.models.around(self.run)
        for module in hooked:
            if next(module.parameters(), None) is not None:
                vars(module)[slot] = _Slot(self, module)
        try:
            yield
        finally:
            for module in hooked:
                if isinstance(vars(module).get(slot), _Slot):
                    del vars(module)[slot]

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        is_idle = self.inside and not self.functions and self.layer is _own_call
        is_ours = not is_idle and threading.get_ident() == self._thread
        if not is_ours or torch_private.in_functional_transform():
            return torch_private.own_call(module)(*args, **kwargs)
        if self.inside:
            return self._inner(module, args, kwargs)
        given = pytree.operands(args, kwargs) or pytree.tensors((args, kwargs))
        for tensor in (*given, *itertools.islice(module.parameters(), 1)):
            if not tensor.is_cpu:
                self.on_other_device(module, tensor.device)
                return _own_call(module, args, kwargs)
        return self._outermost(module, args, kwargs)

    def _inner(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        encoder = isinstance(module, nn.TransformerEncoder)
        if encoder and not module.training and torch.overrides.has_torch_function((_PROBE,)):
            # Its inference path zeroes padded positions, and is off while functions are
            # intercepted. So it runs as one function.
            return handle_torch_function(transformer_encoder, (), module, *args, **kwargs)
        return self.layer(module, args, kwargs)


def _own_call(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return torch_private.own_call(module)(*args, **kwargs)


_PROBE = torch.empty(0)
_INNERMOST, _OUTERMOST = _Functions.__torch_function__.__code__, Calls.run.__code__


def call_site() -> int:
    """Identifies the lines of code between the model call and the function being intercepted."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not _INNERMOST:
        frame = frame.f_back
    lines: list[int] = []
    while frame.f_code is not _OUTERMOST:
        lines += (id(frame.f_code), frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(lines))


def transformer_encoder(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return torch_private.own_call(module)(*args, **kwargs)


class _Slot:
    def __init__(self, calls: Calls, module: nn.Module) -> None:
        self._calls, self._module = calls, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch_private.own_call(self._module)(*args, **kwargs)
        return self._calls.enter(self._module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Recurrent layers copy and pickle this slot. It turns into None there.
        return type(None), ()
