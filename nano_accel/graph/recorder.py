"""Sees each torch function in a model's call, and defers it or lets it run."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.graph import deferred
from nano_accel.graph.deferred import METADATA, Deferred
from nano_accel.graph.nodes import Meta
from nano_accel.graph.recording import Owner, Recording
from nano_accel.graph.rules import RULES, SAME, Signature, Site
from nano_accel.graph.rules.signature import spelled
from nano_accel.hooks.calls import Args, Kwargs, Proceed, by_parts, can_replace
from nano_accel.system import pytree, torch_private

_MOST_SIGNATURES = 20_000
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
_OF_METADATA = {
    *METADATA,
    *spelled("size dim", [Tensor]),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "ndim", "device", "requires_grad")
    ),
}
# Their names don't say that they write, or that they hand the memory out.
_MAY_WRITE = "batch_norm instance_norm embedding numpy array dlpack data_ptr storage backward grad"


class _Unusual(Exception):
    """An argument that no rule takes."""


class Signatures:
    """What the rules have said of each function, for each set of shapes and options."""

    rules: Mapping[object, Any] = RULES
    takes_autocast = False

    def __init__(self, passes: Collection[str]) -> None:
        self._passes = passes
        self._known: dict[Any, Any] = {}

    def of(self, function: Any, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        """A signature, a list of them, `SAME` or None. It fills `tensors` with the function's."""
        try:
            key: Any = function, _described(args, tensors)
            if kwargs:
                key = *key, *kwargs, _described(kwargs.values(), tensors)
        except _Unusual:
            return None
        key = key, self.context(tensors)
        found = self._known.get(key, self)
        if found is self:
            if not can_replace():  # a mode or a hook would see the rule's own operations
                return None
            if len(self._known) > _MOST_SIGNATURES:
                self._known.clear()
            found = self._known[key] = self.infer(function, args, kwargs)
        return found

    def context(self, tensors: list[Any]) -> Any:
        """What else a rule's answer depends on."""
        return torch.is_grad_enabled()

    def infer(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        learns = torch.is_grad_enabled()
        with (
            torch_private.unobserved(),
            torch.inference_mode(False),
            torch.set_grad_enabled(learns),
        ):
            try:
                args, kwargs = pytree.map_tensors(_on_meta, (args, kwargs))
                return RULES[function](Site(function, args, kwargs, self._passes), *args, **kwargs)
            except Exception:
                return None


def _on_meta(tensor: Tensor) -> Tensor:
    meta = tensor._meta if type(tensor) is Deferred else Meta.of(tensor)
    own = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
    return own.requires_grad_(meta.requires_grad and torch.is_grad_enabled())


def _described(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Deferred:
            tensors.append(value)
            found.append(value._meta)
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


def record(recording: Recording, found: Any, tensors: list[Any]) -> Any:
    """The deferred result. None if the recording can't take the call."""
    with recording.lock:
        if not recording.is_open or not recording.state.has_same_autograd():
            return None
        if type(found) is list:
            operands = [tensors[place] for place in found[0].places]
            return tuple(recording.add(each, operands, ()) for each in found)
        operands = [tensors[place] for place in found.places]
        if recording.has_writes and recording.conflicts(operands, False):
            return None
        if (found.in_place or found.call.writes) and not recording.accepts(found, operands):
            return None
        drawn = found.prepare(*operands) if found.prepare else ()
        return None if drawn is None else recording.add(found, operands, drawn)


class Recorder:
    """For one call of a model."""

    def __init__(self, owner: Owner, signatures: Signatures) -> None:
        self.recording: Recording | None = None
        self.has_deferred = False
        self._owner, self._signatures = owner, signatures

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in self._signatures.rules:
            output = self._deferred(function, args, kwargs)
            if output is not None:
                return output
        elif function in _OF_METADATA:
            return function(*args, **kwargs)
        elif function is F.multi_head_attention_forward:
            return by_parts(functools.partial(self.function, proceed), function, args, kwargs)
        return proceed(function, self._ready(function, args, kwargs), kwargs)

    def _deferred(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        tensors: list[Any] = []
        found, recording = self._signatures.of(function, args, kwargs, tensors), self.recording
        if not found or found is SAME:
            return args[0] if found and args and type(args[0]) is Deferred else None
        first: Signature = found[0] if type(found) is list else found
        continues = False
        for place in first.places:
            if type(tensor := tensors[place]) is Deferred:
                if recording and tensor._source is recording and recording.is_open:
                    continues = True
                else:
                    deferred.resolved(tensor)
                    return self._deferred(function, args, kwargs)
        if not (continues or first.starts) or not can_replace():
            return None
        if torch.is_autocast_enabled("cpu") and not self._signatures.takes_autocast:
            return None
        if recording is None or not (continues or recording.is_open):
            recording = self.recording = Recording(self._owner)
        self.has_deferred = True
        return record(recording, found, tensors)

    def _ready(self, function: Any, args: Args, kwargs: Kwargs) -> Args:
        """Computes what the function may read, and what reads the memory that it may write."""
        place = _TEMPLATES.get(function, len(args))
        if place < len(args) and type(args[place]) is Deferred:
            shape, strides, dtype, _ = args[place]._meta
            template = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            args = *args[:place], template, *args[place + 1 :]
        operands, recording = pytree.operands(args, kwargs), self.recording
        deferred.resolve(operands)
        if recording is not None and recording.is_open:
            may_write = _may_write(function) or "out" in kwargs or kwargs.get("inplace") is True
            if function is F.embedding:
                may_write = kwargs.get("max_norm") is not None
            if recording.conflicts(operands, may_write):
                recording.resolve()
        return args


@functools.lru_cache(maxsize=4096)
def _may_write(function: Any) -> bool:
    name, is_torchs = getattr(function, "__name__", "_"), _is_torchs(function)
    if name == "__get__":
        return function.__self__.__name__ not in ("T", "mT", "data", "is_leaf", "grad_fn")
    if name.startswith(("__i", "__set", "__del")):
        return name not in ("__int__", "__index__", "__invert__", "__iter__")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or not is_torchs or any(word in name for word in _MAY_WRITE.split())


def _is_torchs(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        return function.__module__ in ("torch._tensor", "torch.functional", "torch.nn.functional")
    return isinstance(
        function,
        (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    )
