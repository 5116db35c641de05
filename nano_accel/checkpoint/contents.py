"""What a checkpoint holds: `save`, `load` and `load_weights`."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from nano_accel import api, autotune
from nano_accel.checkpoint import file, fitting, values
from nano_accel.checkpoint.file import CheckpointError
from nano_accel.distributed.comm.group import Group
from nano_accel.engine import execute
from nano_accel.errors import NanoAccelWarning
from nano_accel.report import WHOLE_BATCHES
from nano_accel.sparse import SparsityAlgorithm
from nano_accel.sparse.attachment import within
from nano_accel.system.random_state import RandomState

FORMAT_VERSION = 1
_USUAL = ("model", "optimizer", "scheduler", "scaler", "global_step", "loader")
_RESERVED = ("format_version", "sparsity", "random", "types", "counters", "tuning")


def save(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Saves objects that have a `state_dict`, loaders and plain values, with the random state.

    >>> checkpoint.save("last.pt", model=model, optimizer=optimizer, loader=loader, epoch=3)

    The file is whole or absent whenever the process dies. Every worker must make the call.
    """
    _check_names(objects)
    states = {name: _state(each) for name, each in objects.items()}
    sparsity = {name: [a.state_dict() for a in _algorithms(o)] for name, o in objects.items()}
    counters = {key: _counters(each) for key, each in _owners(objects)}
    contents = {
        "format_version": FORMAT_VERSION,
        **dict.fromkeys(_USUAL),
        **states,
        "sparsity": {name: each for name, each in sparsity.items() if each} or None,
        "random": _random_states(objects),
        "types": {
            name: type(each).__name__
            for name, each in objects.items()
            if isinstance(each, (Optimizer, LRScheduler))
        },
        "counters": {key: each for key, each in counters.items() if each or key in objects},
        "tuning": autotune.choices(),
    }
    contents = {name: values.stored(value, name) for name, value in contents.items()}
    _on_main("save", functools.partial(file.write, Path(path).expanduser(), contents))


def load(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Restores the objects in place, and the random state. Gives all that the file holds.

    >>> epoch = checkpoint.load("last.pt", model=model, optimizer=optimizer)["epoch"]

    With no objects it only reads. If one does not fit, none is changed. Every worker must make
    the call.
    """
    _check_names(objects)
    with file.loading(path):
        return _load(path, objects)


def _load(path: str | os.PathLike[str], objects: dict[str, Any]) -> dict[str, Any]:
    contents = _read(path)
    if "format_version" not in contents:
        raise CheckpointError(
            f"{path} has no format_version, so nano_accel did not write it.\nTo take a plain "
            "state dict, use checkpoint.load_weights, or the runner's is_pretrained_checkpoint."
        )
    objects = {name: each for name, each in objects.items() if each is not None}
    stateful = {name: each for name, each in objects.items() if not _holds_generators(each)}
    for action in [_prepared(path, contents, name, each) for name, each in stateful.items()]:
        action()
    for key, each in _owners(stateful):
        if counters := contents["counters"].get(key):
            api.notes_on(each).update(counters)
    for name, each in stateful.items():
        _restore_sparsity(path, (contents["sparsity"] or {}).get(name, []), each)
    if objects:
        autotune.adopt(contents["tuning"])
        _restore_random_states(contents["random"], objects)
    return contents


def load_weights(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Takes only the weights, from a checkpoint or from a plain state dict.

    >>> checkpoint.load_weights("pretrained.pt", model)
    """
    with file.loading(path):
        contents = _read(path)
        nested = (contents.get(key) for key in ("model", "state_dict", "model_state_dict"))
        state = next((each for each in nested if isinstance(each, dict)), contents)
        fitting.prepared(model, state, str(path))()


def _check_names(objects: dict[str, Any]) -> None:
    for name in objects.keys() & _RESERVED:
        raise CheckpointError(f"The checkpoint keeps {name!r} by itself.\nUse another name.")


def _holds_generators(each: Any) -> bool:
    """Whether its generators are all the state that it has."""
    if hasattr(each, "state_dict"):
        return isinstance(each, RandomState)
    return isinstance(each, DataLoader) or hasattr(each, "get_state")


def _state(each: Any) -> Any:
    if _holds_generators(each):
        return None
    if not hasattr(each, "state_dict"):
        return each
    state = each.state_dict()
    if isinstance(each, LRScheduler):  # its functions are code, which the next run has again
        return {name: value for name, value in state.items() if not callable(value)}
    return state


def _algorithms(each: Any) -> list[SparsityAlgorithm]:
    return within(each) if isinstance(each, nn.Module) else []


def _owners(objects: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The optimizers, the models and their layers, each with its key among the counters."""
    for name, each in objects.items():
        if isinstance(each, nn.Module):
            yield from each.named_modules(prefix=name)
        elif isinstance(each, Optimizer):
            yield name, each


def _counters(owner: Any) -> dict[str, float]:
    """Such as auto_lr's step count. All else that passes keep is a cache."""
    return {key: value for key, value in api.notes_on(owner).items() if type(value) in (int, float)}


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(path).expanduser()
    contents = file.read(path, _on_main("load", path.read_bytes) if _group() else None)
    version = contents.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format_version {version!r}, but this nano_accel reads versions up to "
            f"{FORMAT_VERSION}.\nUpgrade nano_accel."
        )
    if "format_version" in contents and not contents.keys() >= set(_RESERVED):
        raise file.DamagedError(f"{path} is not a checkpoint: some of its entries are missing.")
    return values.restored(contents)


def _prepared(path: Any, contents: dict[str, Any], name: str, each: Any) -> Callable[[], object]:
    if not hasattr(each, "load_state_dict"):
        raise CheckpointError(
            f"{name} is a {type(each).__name__}, which can't be loaded in place.\n"
            f"Take it from the result: checkpoint.load(...)[{name!r}]."
        )
    if contents.get(name) is None:
        held = [key for key, value in contents.items() if key not in _RESERVED and value]
        raise CheckpointError(
            f"{path} holds no {name!r}, only: {', '.join(held)}.\n"
            "Leave it out, or take the weights alone."
        )
    kind = contents["types"].get(name, type(each).__name__)
    if kind != type(each).__name__:
        raise CheckpointError(
            f"The {name} in {path} is {kind}, but this one is {type(each).__name__}.\n"
            "Build it as it was, or take the weights alone."
        )
    return fitting.prepared(each, contents[name], f"The {name} in {path}")


def _restore_sparsity(path: Any, states: list[Any], model: Any) -> None:
    algorithms = _algorithms(model)
    for algorithm, state in zip(algorithms, states, strict=False):
        algorithm.load_state_dict(state)
    # A sparse call may follow, and would draw new masks.
    if states and not algorithms and execute.current() is None:
        warnings.warn(
            f"{path} is sparse and the model is not, so it gets the zeros and no masks. To go on "
            "with sparse training, load inside the accelerated function, or after `attach`.",
            NanoAccelWarning,
            stacklevel=4,
        )


def _random_state(objects: dict[str, Any]) -> RandomState:
    return RandomState({name: each for name, each in objects.items() if _holds_generators(each)})


def _random_states(objects: dict[str, Any]) -> list[Any]:
    own, group = _random_state(objects).state_dict(), _group()
    if group is None or not _has_per_rank_rng():
        return [own]
    return group.all_gather_object(own, _purpose("save"))


def _restore_random_states(states: list[Any], objects: dict[str, Any]) -> None:
    group = _group()
    rank = group.rank if group and _has_per_rank_rng() and group.rank < len(states) else 0
    _random_state(objects).load_state_dict(states[rank])


def _has_per_rank_rng() -> bool:
    running = execute.current()
    return running is not None and running.job.mode == WHOLE_BATCHES


def _group() -> Group | None:
    running = execute.current()
    group = running.job.group if running else None
    return None if group is None or group.alone else group


def _purpose(verb: str) -> str:
    return f"checkpoint.{verb}(), which every worker must call"


def _on_main(verb: str, action: Callable[[], Any]) -> Any:
    """Only worker 0 needs to see the disk. All the workers get its result, or its error."""
    group = _group()
    if group is None:
        return action()
    try:
        outcome = action() if group.rank == 0 else None
    except (CheckpointError, OSError, MemoryError) as error:
        outcome = error
    outcome = group.broadcast_object(outcome, _purpose(verb))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
