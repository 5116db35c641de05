"""Sees each torch function in a model's call, and defers it or lets it run."""

from __future__ import annotations

import functools
import gc
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.graph import deferred, effects
from nano_accel.graph.deferred import METADATA, pending
from nano_accel.graph.nodes import Meta
from nano_accel.graph.recording import Owner, Recording
from nano_accel.graph.rules import RULES, SAME, Signature, Site, low_precision
from nano_accel.graph.rules.signature import spelled
from nano_accel.hooks.calls import Args, Kwargs, Proceed, by_parts, can_replace, is_unwatched
from nano_accel.system import pytree, torch_private
from nano_accel.system.backend_flags import BackendFlags

_MOST_SIGNATURES = 20_000
# In the mean over a model's call.
_FEWEST_VALUES = 1 << 15
_CONSTANTS = {
    int,
    float,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
}
# The place of an argument of which only the metadata is read.
_TEMPLATES = {
    **dict.fromkeys(spelled("new_empty new_zeros new_ones new_full new_tensor", [Tensor]), 0),
    **dict.fromkeys(spelled("empty_like zeros_like ones_like full_like rand_like randn_like"), 0),
    **dict.fromkeys(spelled("to type_as expand_as view_as reshape_as", [Tensor]), 1),
}


class _Unusual(Exception):
    """An argument that no rule takes."""


class Signatures:
    """What the rules have said of each function, for each set of shapes and options."""

    rules: Mapping[object, Any] = RULES
    # Whether calls are recorded with oneDNN off.
    takes_any_backend = False

    def __init__(self, passes: Collection[str]) -> None:
        self._passes = passes
        self._known: dict[Any, Any] = {}

    def of(
        self, function: Any, args: Args, kwargs: Kwargs, flags: BackendFlags, tensors: list[Any]
    ) -> Any:
        """A signature, a list of them, `SAME` or None. It fills `tensors` with the function's."""
        try:
            key: Any = function, _described(args, tensors)
            if kwargs:
                key = *key, *kwargs, _described(kwargs.values(), tensors)
        except _Unusual:
            return None
        key = key, flags, self.context(tensors)
        found = self._known.get(key, self)
        if found is self:
            if not is_unwatched():  # a mode would see the rule's own operations
                return None
            if len(self._known) > _MOST_SIGNATURES:
                self._known.clear()
            # What a rule keeps must not change with a list of the user's.
            own = _copied(args), {name: _copied(value) for name, value in kwargs.items()}
            had_dynamo = torch_private.has_dynamo()
            torch_private.prepare_meta_device()
            found = self._known[key] = self.infer(function, *own)
            if not had_dynamo and torch_private.has_dynamo():
                gc.collect()  # the meta device's import leaves garbage that holds the user's frames
        return found

    def context(self, tensors: list[Any]) -> Any:
        """What else a rule's answer depends on."""
        is_cast = torch.is_autocast_enabled("cpu")
        return torch.is_grad_enabled(), is_cast and torch.get_autocast_dtype("cpu")

    def infer(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        learns = torch.is_grad_enabled()
        with (
            torch_private.unobserved(),
            torch_private.without_saved_tensor_hooks(),
            torch.inference_mode(False),
            torch.set_grad_enabled(learns),
        ):
            try:
                args, kwargs = pytree.map_tensors(_on_meta, (args, kwargs))
                site = Site(function, args, kwargs, self._passes)
                if low_precision.applies(site):
                    found = low_precision.by_rule(RULES[function], site)
                else:
                    found = RULES[function](site, *args, **kwargs)
            except Exception:
                return None
        if found and found is not SAME:
            cast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
            first_of(found).original = functools.partial(_under_autocast, *cast, site.bound())
        return found


def first_of(found: Signature | list[Signature]) -> Signature:
    return found[0] if isinstance(found, list) else found


def _under_autocast(dtype: torch.dtype, is_on: bool, function: Any, *tensors: Tensor) -> Any:
    with torch.autocast("cpu", dtype, is_on):
        return function(*tensors)


def _copied(value: Any) -> Any:
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _on_meta(tensor: Tensor) -> Tensor:
    meta = Meta.of(tensor)
    own = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
    return own.requires_grad_(meta.requires_grad and torch.is_grad_enabled())


def _described(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Tensor and (own := pending(value)):
            tensors.append(value)
            found.append(own.meta)
        elif kind is int or kind in _CONSTANTS:
            # 1 and 1.0 are equal, and so are 0.0 and -0.0.
            found.append(value.hex() if kind is float else value)
        elif kind is nn.Parameter or kind is Tensor:
            if (
                value.layout is not torch.strided
                or not value.is_cpu
                or value.is_nested
                or value.is_neg()
            ):
                raise _Unusual
            tensors.append(value)
            found.append((value.shape, value.stride(), value.dtype, value.requires_grad))
        elif kind is tuple or kind is list or kind is torch.Size:
            found.append((kind is list, _described(value, tensors)))
        elif kind is bool:
            found.append((bool, value))
        elif kind is slice:
            found.append((slice, _described((value.start, value.stop, value.step), _NO_TENSORS)))
        else:
            raise _Unusual
    return tuple(found)


class _NoTensors(list[Any]):
    def append(self, tensor: Any) -> None:
        raise _Unusual


_NO_TENSORS = _NoTensors()


class Recorder:
    """For one call of a model."""

    # Whether every rank of a launcher records the same call, and must cut it at the same places.
    is_on_every_rank = False

    def __init__(self, owner: Owner, signatures: Signatures, is_replay: bool = False) -> None:
        """In a replay no code of the user's runs, and the size of a call decides nothing."""
        self.recording: Recording | None = None
        self.has_deferred = False
        # Sees the functions instead, while a checkpointed one runs.
        self.inner: Recorder | None = None
        self._count = self._values = 0
        self._owner, self._signatures, self._is_replay = owner, signatures, is_replay

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.inner is not None:
            return self.inner.function(proceed, function, args, kwargs)
        if function in self._signatures.rules:
            output = self._deferred(function, args, kwargs)
            if output is not None:
                return output
        elif function in METADATA:
            return function(*args, **kwargs)
        elif function is F.multi_head_attention_forward:
            return by_parts(functools.partial(self.function, proceed), function, args, kwargs)
        return proceed(function, self._ready(function, args, kwargs), kwargs)

    @property
    def is_slight(self) -> bool:
        """Whether its operations were so small that recording them took longer than it saved."""
        return not self._is_replay and self._values < self._count * _FEWEST_VALUES

    def settle(self) -> None:
        if self.recording is not None and self.recording.is_open:
            self.recording.resolve()

    def count_in(self, inner: Recorder) -> None:
        self.has_deferred |= inner.has_deferred
        self._count, self._values = self._count + inner._count, self._values + inner._values

    def _may_defer(self) -> bool:
        return can_replace()

    def _starts(self, signature: Signature) -> bool:
        return signature.starts or self._is_replay

    def _deferred(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        tensors: list[Any] = []
        flags = BackendFlags.now()
        found = self._signatures.of(function, args, kwargs, flags, tensors)
        if not found or found is SAME:
            return args[0] if found and args and pending(args[0]) else None
        recording = self.recording if self.recording and self.recording.is_open else None
        if recording is not None and recording.state.flags != flags:
            recording = recording.resolve()  # type: ignore[func-returns-value]
        first, continues = first_of(found), False
        for place in first.places:
            if own := pending(tensors[place]):
                if own.source is recording:
                    continues = True
                else:
                    deferred.resolved(tensors[place])
                    return self._deferred(function, args, kwargs)
        if not (continues or self._starts(first)) or not self._may_defer():
            return None
        if not (flags.onednn or self._signatures.takes_any_backend):
            return None
        if recording is None:
            recording = Recording(self._owner, not self._is_replay, self.is_on_every_rank)
        self.recording, self.has_deferred = recording, True
        if not first.call.is_view:
            self._count, self._values = self._count + 1, self._values + first.values
        output = self._record(recording, found, tensors)
        if recording.is_full:
            recording.resolve()
        return output

    def _ready(self, function: Any, args: Args, kwargs: Kwargs) -> Args:
        """Computes what the function may read, and what reads the memory that it may write."""
        place = _TEMPLATES.get(function, len(args))
        if place < len(args) and (own := pending(args[place])):
            shape, strides, dtype, _ = own.meta
            template = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            args = *args[:place], template, *args[place + 1 :]
        operands, recording = pytree.operands(args, kwargs), self.recording
        deferred.resolve(operands)
        if (recording is not None and recording.is_open) and (
            effects.runs_other_code(function, operands)
            or recording.conflicts(operands, effects.may_write(function, kwargs))
        ):
            recording.resolve()
        return args

    def _record(self, recording: Recording, found: Any, tensors: list[Tensor]) -> Any:
        """The deferred result. None if the recording can't take the call."""
        operands = [*map(tensors.__getitem__, first_of(found).places)]
        with recording.lock:
            if not recording.is_open or not recording.state.has_same_autograd():
                return None
            if type(found) is list:
                if recording.conflicts(operands, False):
                    return None
                return tuple(recording.add(each, operands, ()) for each in found)
            if not recording.accepts(found, operands):
                return None
            drawn = found.prepare(*operands) if found.prepare else ()
            return None if drawn is None else recording.add(found, operands, drawn)
