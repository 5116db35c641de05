"""Cuts pruned neurons out of a model."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nano_accel.errors import ConfigError, NanoAccelWarning
from nano_accel.sparse import attachment, chains
from nano_accel.sparse.chains import Blocked, Chains, Stop
from nano_accel.sparse.dataflow import Dataflow
from nano_accel.sparse.outputs import neuron_dim
from nano_accel.system import pytree

M = TypeVar("M", bound=nn.Module)
Changes = dict[tuple[nn.Module, str], Any]


def compact(model: M, example_input: Any) -> M:
    """A smaller, dense copy of a model trained with `pattern="neuron"`, with the same outputs.

    >>> small = sparse.compact(model, images[:2])

    A tuple is taken as the model's arguments, and a dict as its keywords. A warning names each
    layer that has pruned neurons and had to stay whole.
    """
    was_sparse = bool(attachment.within(model))
    small = attachment.finalize(copy.deepcopy(model))
    modes = {module: module.training for module in small.modules()}
    small.eval()

    def run() -> Any:
        torch.default_generator.manual_seed(0)
        given = pytree.map_tensors(torch.clone, example_input)
        if isinstance(given, Mapping) and _takes_keywords(small, given):
            return small(**given)
        return small(*given) if isinstance(given, tuple) else small(given)

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        flow = Dataflow(run, chains.LAYERS)
        if not flow.outputs:
            raise ConfigError("The model gave no tensor.\ncompact needs its outputs to compare.")
        paths = Chains(small, flow)
        pruned = {n: m for n, m in small.named_modules() if _has_dead_neurons(m)}
        whole = {}
        for name, layer in pruned.items():
            try:
                _try(_cut(layer, paths.follow(layer)), run, flow.outputs)
            except Blocked as reason:
                whole[name or type(layer).__name__] = reason
    for module, training in modes.items():
        module.training = training
    if whole or not pruned:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in whole.items())
        hint = "" if was_sparse else ", and no masks"
        message = f"compact left these layers whole:{lines}"
        nothing = f'The model has no pruned neuron{hint}. Train it with pattern="neuron".'
        warnings.warn(message if whole else nothing, NanoAccelWarning, stacklevel=2)
    return small


def _takes_keywords(model: nn.Module, given: Mapping[Any, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**given)
    except TypeError:
        return False
    return True


def _alive(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).flatten(1).any(1)


def _has_dead_neurons(module: nn.Module) -> bool:
    weights = (p for name, p in module.named_parameters(recurse=False) if "weight" in name)
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):  # a padding row is no neuron
        return False
    return any(p.dim() > 1 and not _alive(p, neuron_dim(module)).all() for p in weights)


def _cut(layer: Any, stops: list[Stop]) -> Changes:
    """A neuron without weights gives a constant, which the layers that read it take over."""
    alive = _alive(layer.weight, neuron_dim(layer))
    readers = {stop: _constants(stop, ~alive) for stop in stops if stop.call.name in chains.LAYERS}
    keep = alive.clone()
    # Padding makes a constant's effect differ at the borders, so one such neuron stays for all.
    carriers = {
        stop: int(constants.abs().argmax())
        for stop, constants in readers.items()
        if constants.any() and _has_borders(stop.module)
    }
    for stop, place in carriers.items():
        keep[place // stop.repeat] = True
    keep[0] |= ~keep.any()
    changes: Changes = {}
    _select(changes, layer, keep, neuron_dim(layer))
    _resize(changes, layer, keep, ("out_features", "out_channels"))
    for stop in stops:
        kept = keep.repeat_interleave(stop.repeat)
        if stop in readers:
            _absorb(changes, stop.module, readers[stop] * ~kept, readers[stop], carriers.get(stop))
            weight = changes[stop.module, "weight"]
            changes[stop.module, "weight"] = _rows(weight, kept, 1 - neuron_dim(stop.module))
            _resize(changes, stop.module, kept, ("in_features", "in_channels"))
        elif getattr(stop.module, "num_parameters", None) != 1:
            _select(changes, stop.module, kept, 0)
            _resize(changes, stop.module, kept, ("num_features", "num_parameters"))
    return changes


def _constants(stop: Stop, dead: Tensor) -> Tensor:
    """What each input of the layer is, if it comes from a dead neuron; otherwise 0."""
    assert stop.call.seen is not None
    seen = stop.call.seen.movedim(chains.channel_dim(stop.call), 0)
    seen = seen.reshape(len(seen), -1).masked_fill(~dead.repeat_interleave(stop.repeat)[:, None], 0)
    if not _is_close(seen, seen[:, :1].expand_as(seen)):
        raise Blocked("its pruned neurons don't reach the next layer as constants")
    return seen[:, 0]


def _has_borders(layer: Any) -> bool:
    padding = getattr(layer, "padding", "valid")
    padded = padding != "valid" and any(padding) and layer.padding_mode == "zeros"
    return padded or bool(neuron_dim(layer))


def _absorb(changes: Changes, layer: Any, lost: Tensor, all_: Tensor, carrier: int | None) -> None:
    weight = layer.weight.clone()
    by_input = weight.movedim(1 - neuron_dim(layer), 0)
    effect = torch.tensordot(lost.to(weight.dtype), by_input, 1)
    if carrier is not None:
        by_input[carrier] += effect / all_[carrier]
    elif effect.any():
        shift = effect.reshape(len(effect), -1).sum(1)
        changes[layer, "bias"] = shift if layer.bias is None else layer.bias + shift
    changes[layer, "weight"] = weight


def _rows(tensor: Tensor, keep: Tensor, dim: int) -> Tensor:
    return tensor.index_select(dim, keep.nonzero()[:, 0])


def _select(changes: Changes, module: nn.Module, keep: Tensor, weight_dim: int) -> None:
    for name, tensor in chains.own_tensors(module).items():
        if name in ("weight", "bias", "running_mean", "running_var"):
            changes[module, name] = _rows(tensor, keep, weight_dim if name == "weight" else 0)


def _resize(changes: Changes, module: nn.Module, keep: Tensor, names: tuple[str, ...]) -> None:
    changes.update({(module, name): int(keep.sum()) for name in names if hasattr(module, name)})


def _try(changes: Changes, run: Callable[[], Any], expected: list[Tensor]) -> None:
    """Keeps the changes if the model still gives its outputs. `forward` may name a size."""
    with contextlib.ExitStack() as undo:
        for (module, name), value in changes.items():
            old = getattr(module, name)
            if name in ("weight", "bias") and (old is None or isinstance(old, nn.Parameter)):
                like = module.get_parameter("weight") if old is None else old
                value = nn.Parameter(value, like.requires_grad)
            undo.callback(setattr, module, name, old)
            setattr(module, name, value)
        try:
            outputs = pytree.tensors(run(), objects=True)
        except Exception as error:
            raise Blocked(f"forward fails with fewer neurons: {error}".splitlines()[0]) from error
        if len(outputs) != len(expected) or not all(map(_is_close, outputs, expected)):
            raise Blocked("the outputs would change with fewer neurons")
        undo.pop_all()


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 * scale
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
