"""Intercepts calls of the user's models, and the torch functions that run inside them."""

from __future__ import annotations

import functools
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from nano_accel.hooks import encoder_paths, patches, seats
from nano_accel.hooks.chain import Chain, Order
from nano_accel.system import interrupts, pytree, torch_private

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A wrapper gets the next in line first: wrapper(proceed, module or function, args, kwargs).
Proceed = Callable[[Any, Args, Kwargs], Any]
Wrapper = Callable[[Proceed, Any, Args, Kwargs], Any]

# These only make a call faster, so a call in which they find nothing to do may go past them.
_OPTIONAL = {
    Order.TIMING,
    Order.BACK_OFF_TO_FLOAT32,
    Order.AUTOCAST,
    Order.FLOAT32_FALLBACK,
    Order.SPLIT_IF_FASTER,
    Order.BACK_OFF,
    Order.GRAPH,
    Order.CHANNELS_LAST,
    Order.KERNELS,
}
_MOST_KINDS = 1000
_numel = operator.methodcaller("numel")


def may_run_again() -> bool:
    """Whether this code may be run again during backward, where nothing is intercepted."""
    return torch_private.saved_tensors_are_hooked() or torch_private.in_custom_function()


def can_replace() -> bool:
    """Whether a torch function may run in a kernel or a layout that is not PyTorch's choice."""
    return is_unwatched() and not may_run_again()


def is_unwatched() -> bool:
    """Whether no transform or mode expects to see PyTorch's own operators."""
    transformed = torch_private.in_functional_transform() or torch_private.in_forward_mode()
    return not (transformed or torch_private.is_observed())


class WeakTensorSet:
    """A set of tensors that neither keeps them alive nor leaves anything on them."""

    def __init__(self) -> None:
        self.known: dict[int, weakref.ref[Tensor]] = {}

    def add(self, tensor: Tensor) -> None:
        self.known[id(tensor)] = weakref.ref(tensor)

    def discard(self, tensor: Tensor) -> None:
        self.known.pop(id(tensor), None)

    def __contains__(self, tensor: object) -> bool:
        reference = self.known.get(id(tensor))
        return reference is not None and reference() is tensor

    def __iter__(self) -> Iterator[Tensor]:
        alive = [reference() for reference in self.known.values()]
        return (tensor for tensor in alive if tensor is not None)


class _Functions(torch_private.FunctionMode):
    def __init__(self, run: Proceed) -> None:
        self._run = run

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._run(function, args, kwargs or {})


def by_parts(run: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Calls one of torch's Python functions, which a mode sees whole, so that `run` sees inside."""
    return _under(_Functions(run), torch_private.opened(function), args, kwargs)


def _under(mode: _Functions, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    try:
        try:
            mode.__enter__()
            return function(*args, **kwargs)
        finally:
            torch_private.remove_function_mode(mode)
    except BaseException as error:
        interrupts.close_cut_contexts(error)  # one of PyTorch's would put the mode back
        torch_private.remove_function_mode(mode)  # the first try may have been cut short
        raise


def call_function(function: Any, args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


class _Known:
    """What has been found out about a module. It does not keep the module alive."""

    def __init__(self, module: nn.Module, forget: Callable[[Any], Any]) -> None:
        self.reference = weakref.ref(module, forget)
        self.has_parameters = next(module.parameters(), None) is not None
        self.is_compiled = torch_private.is_compiled(module)
        self.holds_compiled = any(map(torch_private.is_compiled, torch_private.submodules(module)))
        self.was_used = False
        # The kinds of call in which there was nothing to do.
        self.idle: set[Any] = set()
        # By their classes, those of the modules that only wrap this one. Solvers make one anew for
        # each step.
        self.idle_in_wrappers: dict[type, set[Any]] = {}


class Calls:
    """The wrappers in `models` see each outermost call of a module that has parameters.

    While one runs it may add to `functions`, which then see every torch function in that call.
    """

    def __init__(self, hooks: Any) -> None:
        self.models: Chain[Wrapper] = Chain()
        self.functions: Chain[Wrapper] = Chain()
        # For a torch function, the operator that has other implementations of it.
        self.kernels: dict[Any, Any] = {}
        # Given an operator's name and candidates, gives the fastest. None if that is PyTorch's.
        self.fastest: Callable[[str, Any], Any] = lambda *_: None
        # By an operator's name, what may give more candidates, as their `then` does, or None.
        self.refinements: dict[str, Callable[[Any, str], Any]] = {}
        # Runs a model or a layer at any depth.
        self.layer: Proceed = _own_call
        # Is told of a model call that runs as in plain, and why.
        self.on_plain: Callable[[nn.Module, str], None] = lambda *_: None
        # Whether a model's calls must stay under our autocast, however fast float32 is.
        self.keeps_autocast: Callable[[nn.Module], bool] = lambda _: False
        self.inside = self.is_in_backward = False
        # An optional wrapper sets this if it has done anything, or may do in a call of that kind.
        self.worked = False
        # How many calls there have been in which one has.
        self.busy = 0
        # Set while nothing needs to see the layers of a call.
        self.passing = False
        # The time in calls that went past the wrappers.
        self.idle_seconds = 0.0
        self._hooks = hooks
        self.known: dict[int, _Known] = {}

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Calls `module` past the wrappers, with the current `functions` in force."""
        before, self.inside = self.inside, True
        try:
            functions = self.functions
            if self.is_compiled(module):
                # Only this wrapper is needed for the layers around the compiled ones to work.
                functions = functions.only(Order.AUTOCAST)
                if not functions:
                    return _own_call(module, args, kwargs)
            if not functions:
                return self.layer(module, args, kwargs)
            mode = _Functions(functions.around(call_function))
            return _under(mode, self._inner, (module, args, kwargs), {})
        finally:
            self.inside = before

    @property
    def is_optional(self) -> bool:
        """Whether a model's call may go past all the wrappers, unless it `keeps_autocast`."""
        return self.models.has_only(_OPTIONAL)

    def forget_idle(self) -> None:
        """Every call goes to the wrappers again."""
        for known in self.known.values():
            for kinds in (known.idle, *known.idle_in_wrappers.values()):
                kinds.clear()

    def is_compiled(self, module: nn.Module) -> bool:
        """Whether it holds compiled or scripted code, whose functions can't be intercepted."""
        return self.about(module).holds_compiled

    def in_backward(self, proceed: Callable[[Any], Any], request: Any) -> Any:
        before, self.is_in_backward = self.is_in_backward, True
        try:
            return proceed(request)
        finally:
            self.is_in_backward = before

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self.inside:
            return self._inner(module, args, kwargs)
        if torch_private.is_bare(module) or torch_private.in_functional_transform():
            return _own_call(module, args, kwargs)
        known = self.about(module)
        if not known.has_parameters:
            return _own_call(module, args, kwargs)
        if self.is_in_backward and (may_run_again() or torch_private.in_custom_backward()):
            return self.passed(module, args, kwargs)  # checkpointing runs its layers again
        if known.is_compiled:
            self.on_plain(module, "it is compiled or scripted")
            return self.passed(module, args, kwargs)
        given = pytree.operands(args, kwargs) or pytree.tensors((args, kwargs))
        for tensor in (*given, *itertools.islice(module.parameters(), 1)):
            if not tensor.is_cpu:
                self.on_plain(module, f"it or its input is on {tensor.device}, not the CPU")
                return self.passed(module, args, kwargs)
        if not known.was_used:
            known.was_used = True
            self._hooks.on_use(module)
        kind, self.worked = kind_of(module, args, kwargs), False
        if kind in known.idle and self.is_optional:
            return self.passed(module, args, kwargs)
        output = self.models.around(self.run)(module, args, kwargs)
        self.busy += self.worked
        if not self.worked and self.is_optional and len(known.idle) < _MOST_KINDS:
            known.idle.add(kind)
        return output

    def passed(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Calls it as plain would, with no wrapper around it or its layers."""
        try:
            self.passing = True
            return _own_call(module, args, kwargs)
        finally:
            self.passing = False

    def about(self, module: nn.Module) -> _Known:
        known = self.known.get(id(module))
        if known is None:
            forget = functools.partial(self.known.pop, id(module))
            known = self.known[id(module)] = _Known(module, forget)
            if (inner := torch_private.wrapped(module)) is not None:
                known.idle = self.about(inner).idle_in_wrappers.setdefault(type(module), known.idle)
        return known

    def _inner(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        is_lowered = Order.AUTOCAST in self.functions
        if isinstance(module, nn.TransformerEncoder) and not module.training:
            # Its inference path zeroes padded positions, and is off while functions are
            # intercepted. So it runs as one function, unless autocast may need to see inside.
            paths = encoder_paths.may_zero_padding, encoder_paths.is_all_fused
            is_whole = not is_lowered or any(path(module, *args, **kwargs) for path in paths)
        else:
            is_whole = is_lowered and torch_private.is_compiled(module)
        if is_whole and torch.overrides.has_torch_function((_PROBE,)):
            return handle_torch_function(whole_layer, (), module, *args, **kwargs)
        if self.layer is _own_call or torch_private.in_functional_transform():
            return getattr(module, torch_private.OWN_CALL)(*args, **kwargs)
        known = self.about(module)
        is_ours = known.has_parameters and not known.is_compiled
        return (self.layer if is_ours else _own_call)(module, args, kwargs)


def kind_of(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """What decides whether a call is large enough to gain anything."""
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
        return module.training, torch.is_grad_enabled(), args[0].numel()
    tensors = pytree.operands(args, kwargs) or pytree.tensors((args, kwargs), objects=True)
    return module.training, torch.is_grad_enabled(), *map(_numel, tensors)


def _own_call(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return torch_private.own_call(module)(*args, **kwargs)


_PROBE = torch.empty(0)


def whole_layer(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A layer that the wrappers see as one function, with nothing intercepted inside."""
    return torch_private.own_call(module)(*args, **kwargs)


def _wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
    local, slot, own = seats.local, torch_private.CALL_SLOT, torch_private.OWN_CALL
    dynamo, is_compiling = torch_private.dynamo_callback, torch.compiler.is_dynamo_compiling
    usual, now = torch_private.PYTORCHS_OWN_CALL, time.perf_counter
    before, after, before_grad, after_grad = torch_private.HOOK_TABLES
    all_before, all_after, all_before_grad, all_after_grad = torch_private.GLOBAL_TABLES
    is_pytorchs = torch_private.is_module_call(plain)

    # It runs for every layer. In a call that gains nothing it stands in for two of PyTorch's
    # frames, so that a tiny model is no slower.
    @functools.wraps(plain)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or getattr(module, slot) is not None:
            return plain(module, *args, **kwargs)
        hooks = local.seat.hooks
        is_layer = hooks is not None and hooks.calls.passing
        if not is_layer:
            if dynamo() or (hooks := hooks or seats.hooks(module)) is None:
                return plain(module, *args, **kwargs)
            calls = hooks.calls
            if calls.inside:
                return calls.enter(module, args, kwargs)
            if hooks.plans is None or not hooks.plans.takes(module, args, kwargs):
                known = calls.known.get(id(module))
                if not (known and known.idle and kind_of(module, args, kwargs) in known.idle):
                    return calls.enter(module, args, kwargs)
        elif not is_pytorchs:
            return plain(module, *args, **kwargs)
        state = module.__dict__
        if (
            before not in state
            or (state[before] or state[after] or state[before_grad] or state[after_grad])
            or (all_before or all_after or all_before_grad or all_after_grad)
            or (own in state or getattr(type(module), own) is not usual)
        ):
            run = getattr(module, own)
        elif is_layer and len(args) == 1 and not kwargs:
            return module.forward(args[0])  # Python makes such a call fastest
        else:
            run = module.forward
        if is_layer:
            return run(*args, **kwargs)
        started = now()
        try:
            calls.passing = True
            return run(*args, **kwargs)
        finally:
            calls.passing = False
            calls.idle_seconds += now() - started

    torch_private.hide_from_dynamo(call)
    return call


patch = patches.shared("nn.Module.__call__", _wrap)
