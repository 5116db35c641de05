"""Chooses the parameters that an algorithm masks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from nano_accel.errors import ConfigError
from nano_accel.sparse import outputs
from nano_accel.sparse.masked import Masked, Place
from nano_accel.sparse.patterns import Neuron, NOfM
from nano_accel.sparse.settings import Settings

# The last two are the lengths that weight normalisation keeps.
_DENSE_NAME = re.compile(
    r"embed|norm(?!al(?!i))|lm_head|(^|[._])(emb|ln|bn)([._\d]|$)|weight_g$|original0$", re.I
)
# Each direction of weight normalisation, and the length that is kept beside it.
_LENGTHS = {"weight_v": "weight_g", "original1": "original0"}
_DENSE_TYPE = re.compile(r"Embedding|Norm(?!al(?!i))")


@dataclasses.dataclass
class _Candidate:
    parameter: Tensor
    names: list[str] = dataclasses.field(default_factory=list)
    places: list[Place] = dataclasses.field(default_factory=list)


def select(model: nn.Module, entries: list[Settings], messages: list[str]) -> list[list[Masked]]:
    """For each entry, the parameters that it is the first to match. Warnings go to `messages`."""
    free = _candidates(model)
    by_neuron = any(isinstance(entry.pattern, Neuron) for entry in entries)
    last = outputs.last_weights(model) if by_neuron else set()
    chosen = [list(_take(free, entry, last, messages)) for entry in entries]
    for place, (entry, found) in enumerate(zip(entries, chosen, strict=True)):
        unused = [glob for glob, _ in entry.schedules if all(m.glob != glob for m in found)]
        if unused:
            which = f"Entry {place} of the sparsity" if len(entries) > 1 else "The sparsity"
            messages.append(
                f"{which} matches no parameter of {type(model).__name__}"
                f"{'' if unused == ['*'] else f' with {unused}'}. Check `param_filter` and the "
                "globs against `model.named_parameters()`."
            )
    return chosen


def _take(
    free: dict[int, _Candidate], entry: Settings, last: set[int], messages: list[str]
) -> Iterator[Masked]:
    for key, candidate in list(free.items()):
        globs = (g for g, _ in entry.schedules if any(fnmatchcase(n, g) for n in candidate.names))
        glob = next(globs, None)
        if key not in free or glob is None or not _matches(candidate, entry):
            continue
        pattern, shape, (module, own) = entry.pattern, _shape(candidate), candidate.places[0]
        if isinstance(pattern, Neuron):
            if key in last or not pattern.fits(shape):
                continue
            pattern = Neuron(outputs.neuron_dim(module))
        name = free.pop(key).names[0]
        if entry.filters is None and own in _LENGTHS and hasattr(module, _LENGTHS[own]):
            messages.append(
                f"{name} stays dense: under weight_norm, a row that is all pruned gives NaN. "
                "Remove the normalisation, or name the parameter in `param_filter`."
            )
        elif pattern.fits(shape):
            masked = Masked(name, _places(candidate), pattern, glob)
            if isinstance(pattern, Neuron):
                bias = getattr(module, own.replace("weight", "bias"), None)
                if id(bias) in free and free[id(bias)].parameter.shape == (shape[pattern.dim],):
                    found = free.pop(id(bias))
                    masked.bias = Masked(found.names[0], _places(found), pattern)
            yield masked
        elif isinstance(pattern, NOfM):
            messages.append(
                f"{name} stays dense: its rows don't divide into groups of {pattern.m}."
            )
        else:
            raise ConfigError(
                f"{name} has shape {tuple(shape)}, which the balance groups don't divide.\n"
                "Choose counts that do, or leave it out with `param_filter`."
            )


def _candidates(model: nn.Module) -> dict[int, _Candidate]:
    dense = {id(p) for m in model.modules() if _requires_dense(m) for p in m.parameters()}
    found: dict[int, _Candidate] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) not in dense and not _requires_dense(parameter):
                candidate = found.setdefault(id(parameter), _Candidate(parameter))
                candidate.names.append(f"{path}.{own}".lstrip("."))
                if not any(module is m and own == name for m, name in candidate.places):
                    candidate.places.append((module, own))
    return {k: c for k, c in found.items() if nn.parameter.is_lazy(c.parameter) or _learns(c)}


def _learns(candidate: _Candidate) -> bool:
    parameter = candidate.parameter
    return parameter.numel() > 0 and (parameter.is_floating_point() or parameter.is_complex())


def _requires_dense(owner: object) -> bool:
    return bool(getattr(owner, "requires_dense", False))


def _matches(candidate: _Candidate, entry: Settings) -> bool:
    if entry.filters is not None:
        return any(
            fnmatchcase(name, each) if isinstance(each, str) else each(name, candidate.parameter)
            for each in entry.filters
            for name in candidate.names
        )
    types = (kind.__name__ for module, _ in candidate.places for kind in type(module).__mro__)
    if any(map(_DENSE_NAME.search, candidate.names)) or any(map(_DENSE_TYPE.search, types)):
        return False
    return len(_shape(candidate)) > 1


def _shape(candidate: _Candidate) -> torch.Size:
    if nn.parameter.is_lazy(candidate.parameter):
        raise ConfigError(
            f"{candidate.names[0]} is lazy, and has no shape to mask yet.\n"
            "Call the model on one batch first."
        )
    return candidate.parameter.shape


def _places(candidate: _Candidate) -> list[Place]:
    for module, name in candidate.places:
        if isinstance(module, torch.jit.ScriptModule):
            raise ConfigError(
                f"{candidate.names[0]} is in a scripted module, which can't take a mask.\n"
                "Script the model after training it."
            )
        mask = dict(module.named_buffers(recurse=False)).get(f"{name}_mask")
        usable = mask is not None and (mask.dtype, mask.shape) == (torch.bool, _shape(candidate))
        if hasattr(module, f"{name}_mask") and not usable:
            raise ConfigError(
                f"{candidate.names[0]}_mask exists, and is not a bool buffer of the parameter's "
                "shape.\nRename it, or set `requires_dense = True` on the parameter."
            )
    return candidate.places
