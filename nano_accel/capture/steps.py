"""Sees the torch functions of the steps that run by a plan."""

from __future__ import annotations

import functools
import operator
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nano_accel.autotune import Tuner
from nano_accel.capture import replay
from nano_accel.capture.following import DIFFERS
from nano_accel.capture.learning import Options
from nano_accel.capture.loop import Loop, Owner, Plan
from nano_accel.capture.step import Step
from nano_accel.capture.trace import START
from nano_accel.graph import effects
from nano_accel.graph.deferred import METADATA
from nano_accel.graph.rules.signature import spelled
from nano_accel.hooks.calls import Args, Calls, Kwargs, kind_of
from nano_accel.runtime.traceable import Untraceable
from nano_accel.system import interrupts, pytree, torch_private
from nano_accel.system.backend_flags import BackendFlags

_MOST_KINDS = 64
_MOST_WEIGHTS = 1 << 21
# Others run in a plan too, but in PyTorch's operators, and so no faster.
_DTYPES = {torch.float32}
_NO_KEYWORDS: Kwargs = {}
_requires_grad = operator.attrgetter("requires_grad")
# They write nothing, and their results have no history. So PyTorch may run them on any tensor.
_READS = {
    *METADATA,
    *(getattr(Tensor, name).__get__ for name in ("data", "grad", "is_leaf", *torch_private.FACTS)),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    *spelled(
        "__array__ __bool__ __eq__ __float__ __format__ __ge__ __gt__ __int__ __le__ __lt__ __ne__ "
        "__repr__ all allclose any argmax argmin argsort data_ptr detach empty_like eq full_like "
        "ge gt isfinite isinf isnan item le lt multinomial ne new_empty new_full new_ones "
        "new_tensor new_zeros numpy ones_like rand_like randn_like tolist zeros_like",
        (torch, Tensor),
    ),
}


class Host(Protocol):
    """What the steps need from the accelerated call."""

    calls: Calls
    tuner: Tuner

    def notes_on(self, owner: Owner) -> dict[Any, Any]: ...

    def ran(self, seconds_in_backward: float) -> None:
        """A step has ended in its plan."""

    def settle(self) -> None:
        """Computes the tensors that the graph has deferred."""

    def update_barriers(self) -> None: ...

    def left(self, reason: str) -> None: ...


class Steps(torch_private.FunctionMode):
    """One thread's. It is in force from a step's first model call to its backward pass."""

    def __init__(self, host: Host) -> None:
        self.step: Step | None = None
        self._host, self._calls = host, host.calls
        self._may_begin, self._is_on, self._has_left = True, False, False
        # By the id of an owner and the kind of its call, and by the id of each model that is small,
        # with its encoders.
        self._loops: dict[tuple[int, Any], tuple[weakref.ref[Owner], Loop]] = {}
        self._small: dict[int, tuple[weakref.ref[nn.Module], list[Any]]] = {}
        # The running step's loop while it has no plan, and the count of busy calls before it.
        self._waiting: tuple[Loop, int] | None = None
        self._started = 0.0
        # Whether the running step has begun at `zero_grad`, ahead of any model's call.
        self._is_ahead = False
        self._loop: Loop
        self._plan: Plan

    def takes(self, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """Is asked of each outermost call of a module. If so, no wrapper is to see that call."""
        if self.step is not None:
            if self._is_empty and not torch_private.is_bare(module):
                self.leave()  # this step is the model's after all
            elif (obstacle := self._obstacle(module)) is None:
                return True
            else:
                self.leave(obstacle, True)
        if self._is_on:
            self.stop()
        if not (self._may_begin and torch.is_grad_enabled()) or torch_private.is_bare(module):
            return False
        if not self._calls.about(module).has_parameters:
            return False
        self._may_begin = False
        loop = self._due(module, kind_of(module, args, kwargs))
        if loop is not None and (obstacle := self._obstacle(module)):
            self._host.left(obstacle)
            loop.rest(True)
            return False
        return loop is not None and self._begin(loop, False)

    @property
    def _is_empty(self) -> bool:
        return self._is_ahead and self.step is not None and self.step.cursor[0] == START

    def zeroed(self, optimizer: Optimizer) -> None:
        """A step that calls no model, and so computes with bare parameters, begins here."""
        calls = self._calls
        if self._may_begin and not (self._is_on or calls.inside or calls.passing):
            loop = self._due(optimizer, ()) if torch.is_grad_enabled() else None
            self._may_begin = not (loop is not None and self._begin(loop, True))

    def _due(self, owner: Owner, kind: Any) -> Loop | None:
        """Its loop, if the step that begins now is to have a plan."""
        key, self._waiting = (id(owner), kind), None
        reference, loop = self._loops.get(key) or (None, None)
        if loop is None or reference is None or reference() is not owner:
            if len(self._loops) >= _MOST_KINDS:
                return None
            self._host.update_barriers()
            loop = Loop(owner, kind, self._host.notes_on(owner), self._host.tuner)
            self._loops[key] = weakref.ref(owner, functools.partial(self._loops.pop, key)), loop
        self._started = time.perf_counter()
        if not loop.is_waiting:
            return loop
        self._waiting = loop, self._calls.busy
        return None

    def _obstacle(self, module: nn.Module) -> str | None:
        if self._calls.keeps_autocast(module):
            return "your code sees a model's bf16 tensors"
        known = self._small.get(id(module))
        if known is None or known[0]() is not module:
            layers = torch_private.submodules(module)
            weights = [each for layer in layers for each in torch_private.own_parameters(layer)]
            is_compiled = any(map(torch_private.is_compiled, layers))
            if is_compiled or any(map(nn.parameter.is_lazy, weights)):
                return "it calls a model that is lazy or compiled"
            if sum(map(Tensor.numel, weights)) > _MOST_WEIGHTS:
                return "it calls a model that is too large to gain"
            if not {each.dtype for each in weights} <= _DTYPES:
                return "it calls a model that is not in float32"
            encoders = [weakref.ref(x) for x in layers if isinstance(x, nn.TransformerEncoder)]
            known = self._small[id(module)] = weakref.ref(module), encoders
        # Its inference path is off while a mode is in force, and has other values.
        for each in known[1]:
            if not getattr(each(), "training", True):
                return "it calls an encoder in eval()"
        return None

    def _begin(self, loop: Loop, is_ahead: bool) -> bool:
        calls = self._calls
        if calls.is_in_backward or not calls.is_optional or not torch_private.is_undisturbed():
            return False
        if torch_private.has_other_modes() or torch_private.is_profiled():
            return False
        self._host.settle()
        self._loop, self._plan, self._is_ahead = loop, loop.plan() or loop.new_plan(), is_ahead
        options = Options(not loop.kernels_gain, calls.kernels, loop.room)
        self.step, self._is_on = Step(self._plan.frame(), options), True
        torch_private.add_outermost_function_mode(self)
        return True

    def passes_unseen(self) -> None:
        """Such a step can have no plan, so it does not count towards one."""
        reason = "it runs code that no mode sees, such as a custom function"
        if self._waiting is not None:
            self._waiting = None
            self._host.left(reason)
        self.leave(reason)

    def stop(self) -> None:
        self._is_on = False
        torch_private.remove_function_mode(self)

    def leave(self, reason: str = "its steps differ", is_for_good: bool = False) -> None:
        """From here on, PyTorch runs the step. A plan that has served stays for the next."""
        if (step := self.step) is not None:
            if not (self._plan.steps and self._takes_setback(step)):
                self._loop.rest(is_for_good and not self._plan.steps)
            self._host.left(reason)
            self._may_begin |= self._is_empty
            self.step, self._has_left = None, True
            with self._plan.state.restored():
                interrupts.held(replay.replay, step.frame)

    def _takes_setback(self, step: Step) -> bool:
        """False if the plan has had more than it can win back."""
        self._plan.setbacks += not step.has_setback
        step.has_setback = True
        return self._plan.can_bear_setbacks

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        if (step := self.step) is None:
            return function(*args, **kwargs)
        for follow in step.followers[step.cursor[0]]:
            if (found := follow(function, args, kwargs)) is not DIFFERS:
                return found
        if function in _READS and "out" not in kwargs:
            return function(*args, **kwargs)
        operands = pytree.operands(args, kwargs)
        if torch.is_grad_enabled() and any(map(_requires_grad, operands)):
            if (found := self._learned(step, step.learn, function, args, kwargs)) is not DIFFERS:
                return found
            self.leave()
        elif effects.runs_other_code(function, operands) or (
            effects.may_write(function, kwargs) and step.touches(operands)
        ):
            self.leave("a tensor that it has used is changed before backward")
        return function(*args, **kwargs)

    def _learned(self, step: Step, learn: Callable[..., Any], *given: Any) -> Any:
        if not torch_private.is_undisturbed() or self._plan.state.flags != BackendFlags.now():
            return DIFFERS
        if not self._takes_setback(step):
            return DIFFERS
        self._plan.frames.clear()  # they lack what is learned
        try:
            return learn(*given)
        except Untraceable as error:
            self.leave(str(error), True)
        except Exception:  # PyTorch is to raise it, from the user's line
            self.leave()
        return DIFFERS

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """In place of `Tensor.backward`, which the mode could not end in."""
        self._may_begin, step, waiting, self._waiting = True, self.step, self._waiting, None
        if self._is_on:
            self.stop()
        if step is not None and not self._calls.passing and torch_private.is_undisturbed():
            options = (*args, *kwargs.values())
            is_usual = not options or all(each is None or each is False for each in options)
            if is_usual and self._backward(step, loss):
                return
        self.leave()
        if self._has_left and not args and replay.passes_on(loss):
            kwargs["retain_graph"] = True
        self._has_left = False
        Tensor.backward(loss, *args, **kwargs)
        if waiting is not None:
            waiting[0].waited(time.perf_counter() - self._started, self._calls.busy > waiting[1])

    def _backward(self, step: Step, loss: Tensor) -> bool:
        started = time.perf_counter()
        own = step.ending(loss) or self._learned(step, step.learn_ending, loss)
        if own is None or own is DIFFERS or not step.can_end(own):
            return False
        self.step, plan = None, self._plan
        try:
            step.backward(own)
        finally:
            step.frame.release()
        ended = time.perf_counter()
        self._host.ran(ended - started)
        if step.learner is None:
            plan.frames.append(step.frame)
        if not self._loop.ran(plan, None if step.learner else ended - self._started):
            self._host.left("it measured faster without one")
        return True
