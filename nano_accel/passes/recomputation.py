"""Brings both runs of a checkpointed function to the graph. graph/checkpointing.py records them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.checkpointing import FirstRun, ReentrantRecorder, Script, SecondRun
from nano_accel.graph.engine import Model
from nano_accel.graph.recorder import Recorder, Signatures
from nano_accel.graph.rerun import Rerun
from nano_accel.hooks import Hooks, patches, seats
from nano_accel.hooks.calls import can_replace, is_unwatched
from nano_accel.passes.retry import LoopMode
from nano_accel.system import torch_private
from nano_accel.system.patching import patched


class Recomputation:
    """For one recorded call of a model, and for the backward passes through it.

    Inside `recording(recorder)`, that one sees the model call's functions and is settled.
    """

    def __init__(
        self,
        hooks: Hooks,
        model: Model,
        signatures: Signatures,
        recording: Callable[[Recorder], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._hooks, self._model, self._signatures = hooks, model, signatures
        self._recording = recording

    @contextlib.contextmanager
    def first_run(self, frame: Any, plain: Any) -> Iterator[None]:
        """Stands for `plain`, the hooks under which PyTorch runs a function for its `frame`."""
        region = FirstRun(self._model, self._signatures, plain)
        with self._recording(region), plain:
            yield
            region.finish()
        if region.rerun is not None:
            if not frame.early_stop:
                region.script.last_saving = None
            frame.recompute_fn = functools.partial(
                self._second_run, frame.recompute_fn, region.script, region.rerun
            )

    def _second_run(self, function: Any, script: Script, rerun: Rerun, *args: Any) -> None:
        """The user's Python runs again, as in plain. What it defers is seldom computed."""
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        region = SecondRun(self._model, self._signatures, keeping, script)
        if not self._is_running():
            region.settle()  # the barriers have gone
        with self._recording(region):
            with keeping, contextlib.suppress(torch_private.StopRecomputation):
                _seen_by(region, function, *args)
            region.abandon()
        with seats.retaken(self._hooks):
            rerun.save_again(region.inputs, region.states)

    def reentrant(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            if not self._is_running():
                return function(*args)
            if not torch.is_grad_enabled():
                with self._recording(ReentrantRecorder(self._model, self._signatures)):
                    return function(*args)
            recorder = Recorder(self._model, self._signatures)
            with self._recording(recorder), patched(self._hooks, "recomputation", self):
                return _seen_by(recorder, function, *args)

        return run

    def _is_running(self) -> bool:
        return seats.local.seat.hooks is self._hooks


def _seen_by(recorder: Recorder, function: Callable[..., Any], *args: Any) -> Any:
    """In backward. As in forward, our other modes see a torch function first."""
    mode = LoopMode(recorder.function)
    try:
        torch_private.add_outermost_function_mode(mode)
        return function(*args)
    finally:
        torch_private.remove_function_mode(mode)


def _current() -> Recomputation | None:
    hooks = seats.local.seat.hooks
    return None if hooks is None or torch.compiler.is_dynamo_compiling() else hooks.recomputation


def _wrap_hooks(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def hooks_for(frame: Any) -> Any:
        own = _current()
        return own.first_run(frame, plain(frame)) if own and can_replace() else plain(frame)

    return hooks_for


def _wrap_forward(plain: Callable[..., Any]) -> Any:
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        own = _current()
        return plain(ctx, own.reentrant(function) if own and is_unwatched() else function, *args)

    return staticmethod(forward)


PATCHES = (
    patches.shared(torch_private.CHECKPOINT_HOOKS, _wrap_hooks),
    patches.shared(torch_private.REENTRANT_FORWARD, _wrap_forward),
)
