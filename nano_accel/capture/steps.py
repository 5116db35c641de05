"""Decides which steps run by a plan, and sees the torch functions of those."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nano_accel.capture import replay
from nano_accel.capture.frame import Frame
from nano_accel.capture.learning import Learner
from nano_accel.capture.operators import MOST_VALUES
from nano_accel.capture.step import DIFFERS, Step
from nano_accel.capture.trace import Trace, Untraceable
from nano_accel.graph import effects
from nano_accel.graph.deferred import METADATA
from nano_accel.graph.rules.signature import spelled
from nano_accel.graph.thread_state import ThreadState
from nano_accel.hooks.calls import Args, Calls, Kwargs, kind_of
from nano_accel.system import interrupts, pytree, torch_private
from nano_accel.system.backend_flags import BackendFlags

# Learning a step takes as long as about so many do. A loop that has had them is likely to go on.
_FIRST_WAIT = 32
_NEVER = 1 << 40
_MOST_KINDS = 64
_MOST_WEIGHTS = 1 << 20
# They write nothing, and their results have no history. So PyTorch may run them on any tensor.
_READS = {
    *METADATA,
    *(getattr(Tensor, name).__get__ for name in ("data", "grad", "is_leaf")),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    *spelled(
        "__array__ __bool__ __eq__ __float__ __format__ __ge__ __gt__ __int__ __le__ __lt__ __ne__ "
        "__repr__ all allclose any argmax argmin argsort data_ptr detach empty_like eq full_like "
        "ge gt isfinite isinf isnan item le lt multinomial ne new_empty new_full new_ones "
        "new_zeros numpy ones_like rand_like randn_like tolist zeros_like",
        (torch, Tensor),
    ),
}


class Host(Protocol):
    """What the steps need from the accelerated call."""

    calls: Calls

    def notes_on(self, module: nn.Module) -> dict[Any, Any]: ...

    def ran(self, seconds_in_backward: float) -> None:
        """A step has ended in its plan."""

    def settle(self) -> None:
        """Computes the tensors that the graph has deferred."""

    def left(self, reason: str) -> None: ...


@dataclasses.dataclass
class _Plan:
    trace: Trace
    # What it was learned under.
    state: ThreadState
    threads: int
    # Two take turns, since a loop holds its last loss until it has the next.
    frames: collections.deque[Frame]
    steps: int = 0


class _Loop:
    """The steps that begin with one kind of call of one model.

    The model's notes have how many are to pass before the next try, so a checkpoint carries that.
    """

    def __init__(self, notes: dict[Any, Any], plans: dict[Any, _Plan], kind: Any) -> None:
        self.notes, self.plans, self.kind = notes, plans, kind
        self.wait, self.pause = f"steps before a plan for {kind}", f"last pause for {kind}"

    def rest(self, is_for_good: bool) -> None:
        """Each pause is longer than the last, unless the plan has paid for itself."""
        plan = self.plans.pop(self.kind, None)
        has_paid = plan is not None and plan.steps >= 4 * _FIRST_WAIT
        pause = 0 if has_paid else 4 * self.notes.get(self.pause, 0) + _FIRST_WAIT
        self.notes[self.pause], self.notes[self.wait] = pause, _NEVER if is_for_good else pause


# A decorated function may be a single step, so plans outlive the accelerated call.
_plans: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Plan]] = weakref.WeakKeyDictionary()


class Steps(torch_private.FunctionMode):
    """One thread's. It is in force from a step's first model call to its backward pass."""

    def __init__(self, host: Host) -> None:
        self.step: Step | None = None
        self._host, self._may_begin, self._is_on, self._has_left = host, True, False, False
        # By the id of a model and the kind of its call, and by the id of each model that is small.
        self._loops: dict[tuple[int, Any], tuple[weakref.ref[nn.Module], _Loop]] = {}
        self._small: dict[int, weakref.ref[nn.Module]] = {}
        # The running step's loop: with its model's id while it has no plan, and else alone.
        self._waiting: tuple[int, _Loop] | None = None
        self._loop: _Loop
        self._state: ThreadState

    def takes(self, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """Is asked of each outermost call of a module. If so, no wrapper is to see that call."""
        if self.step is not None:
            known = self._small.get(id(module))
            is_small = (known is not None and known() is module) or self._is_small(module)
            if is_small and sum(kind_of(module, args, kwargs)[2:]) <= MOST_VALUES:
                return True
            self.leave("it calls a model that is too large to gain", True)
        if self._is_on:
            self.stop()
        if not (self._may_begin and module.training and torch.is_grad_enabled()):
            return False
        if torch_private.is_bare(module):
            return False
        self._may_begin, kind = False, kind_of(module, args, kwargs)
        reference, loop = self._loops.get((id(module), kind)) or (None, None)
        if reference is None or reference() is not module:
            loop = self._new_loop(module, kind)
        if loop is None:
            return False
        if loop.notes.get(loop.wait, _FIRST_WAIT) <= 0:
            return self._begin(module, loop)
        self._waiting = id(module), loop
        return False

    def _count_step(self, model: int, loop: _Loop) -> None:
        about = self._host.calls.known.get(model)
        if about is not None and loop.kind in about.idle:  # or else our kernels gain on it
            loop.notes[loop.wait] = loop.notes.get(loop.wait, _FIRST_WAIT) - 1

    def _new_loop(self, module: nn.Module, kind: Any) -> _Loop | None:
        if len(self._loops) >= _MOST_KINDS:
            return None
        loop = _Loop(self._host.notes_on(module), _plans.setdefault(module, {}), kind)
        key = id(module), kind
        self._loops[key] = weakref.ref(module, functools.partial(self._loops.pop, key)), loop
        return loop

    def _is_small(self, module: nn.Module) -> bool:
        """An encoder's inference path is off while a mode is in force, and has other values."""
        layers = torch_private.submodules(module)
        weights = [each for layer in layers for each in torch_private.own_parameters(layer)]
        if (
            any(map(nn.parameter.is_lazy, weights))
            or sum(map(Tensor.numel, weights)) > _MOST_WEIGHTS
        ):
            return False
        if any(
            isinstance(each, nn.TransformerEncoder) or torch_private.is_compiled(each)
            for each in layers
        ):
            return False
        self._small[id(module)] = weakref.ref(module)
        return True

    def _begin(self, module: nn.Module, loop: _Loop) -> bool:
        calls = self._host.calls
        if calls.is_in_backward or not calls.is_optional or not torch_private.is_undisturbed():
            return False
        if torch_private.has_other_modes() or torch_private.is_profiled():
            return False
        self._host.settle()
        self._loop, plan = loop, loop.plans.get(loop.kind)
        if plan is not None and (plan.state.flags, plan.threads) == (
            BackendFlags.now(),
            torch.get_num_threads(),
        ):
            self._state = plan.state
            own = plan.frames.popleft() if len(plan.frames) > 1 else Frame(plan.trace)
            own.reclaim()
            self.step = Step(plan.trace, own, None)
        elif self._is_small(module):
            learner, self._state = Learner(), ThreadState()
            self.step = Step(learner.trace, Frame(learner.trace), learner)
        else:
            self._host.left("its model is too large to gain")
            loop.rest(True)
            return False
        self._is_on = True
        torch_private.add_outermost_function_mode(self)
        return True

    def stop(self) -> None:
        self._is_on = False
        torch_private.remove_function_mode(self)

    def leave(self, reason: str = "its steps differ", is_for_good: bool = False) -> None:
        """From here on, PyTorch runs the step."""
        if (step := self.step) is not None:
            self._loop.rest(is_for_good)
            self._host.left(reason)
            self.step, self._has_left = None, True
            with self._state.restored():
                calls = step.trace.calls[: step.position]
                interrupts.held(replay.replay, calls, step.frame, step.states)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        step = self.step
        if step is None or (function in _READS and "out" not in kwargs):
            return function(*args, **kwargs)
        is_recorded = torch.is_grad_enabled()
        follows = is_recorded and step.learner is None and torch_private.is_undisturbed()
        if follows and (found := step.follow(function, args, kwargs)) is not DIFFERS:
            return found
        operands = pytree.operands(args, kwargs)
        if is_recorded and any(map(_requires_grad, operands)):
            if (
                step.learner is not None
                and (found := self._learn(function, args, kwargs)) is not DIFFERS
            ):
                return found
            self.leave()
        elif effects.runs_other_code(function, operands) or (
            effects.may_write(function, kwargs) and step.touches(operands)
        ):
            self.leave("a tensor that it has used is changed before backward")
        return function(*args, **kwargs)

    def _learn(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        step = self.step
        assert step is not None
        if not torch_private.is_undisturbed() or not self._learned(
            step.learn, function, args, kwargs
        ):
            return DIFFERS
        return step.follow(function, args, kwargs)

    def _learned(self, learn: Callable[..., Any], *given: Any) -> Any:
        try:
            return learn(*given) is not False
        except Untraceable as error:
            self.leave(str(error), True)
        except Exception:  # PyTorch is to raise it, from the user's line
            self.leave()
        return False

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """In place of `Tensor.backward`, which the mode could not end in."""
        self._may_begin, step, waiting, self._waiting = True, self.step, self._waiting, None
        if waiting is not None:
            self._count_step(*waiting)
        if self._is_on:
            self.stop()
        if step is not None and not self._host.calls.passing:
            started = time.perf_counter()
            is_usual = not any(
                each is not None and each is not False for each in (*args, *kwargs.values())
            )
            if is_usual and torch_private.is_undisturbed() and self._backward(step, loss):
                self._host.ran(time.perf_counter() - started)
                return None
        self.leave()
        if self._has_left and not args and replay.passes_on(loss):
            kwargs["retain_graph"] = True
        self._has_left = False
        return Tensor.backward(loss, *args, **kwargs)

    def _backward(self, step: Step, loss: Tensor) -> bool:
        loop = self._loop
        if not (
            self._learned(step.prepare_backward, loss)
            if step.learner
            else step.prepare_backward(loss)
        ):
            return False
        self.step = None
        try:
            step.backward()
        finally:
            step.frame.release()
        assert step.trace.backward is not None
        if step.learner is None:
            if (plan := loop.plans.get(loop.kind)) is not None and plan.trace is step.trace:
                plan.frames.append(step.frame)
                plan.steps += 1
        elif step.trace.backward.pays:
            threads = torch.get_num_threads()
            loop.plans[loop.kind] = _Plan(step.trace, self._state, threads, collections.deque())
        else:
            self._host.left("too few of its operators have a kernel of ours")
            loop.rest(True)
        return True


_requires_grad = operator.attrgetter("requires_grad")
