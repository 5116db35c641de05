"""Reads a loader epoch by epoch, and finds a saved place in it again."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

import nano_accel
from nano_accel import ConfigError, NanoAccelWarning
from nano_accel.checkpoint import RandomState
from nano_accel.runner import batches, counting
from nano_accel.system import random_state

END: Any = object()


@dataclasses.dataclass
class Position:
    """Where training stands between two steps. A checkpoint holds it under "loader"."""

    epoch: int = 0
    # In this epoch. The batches are those of all the workers together.
    steps: int = 0
    batches: int = 0
    # For each worker, the generators as they were when the loader was started.
    start: list[Any] = dataclasses.field(default_factory=list)
    # The loader's length and a checksum of its first batch, by which it is known again.
    identity: tuple[int | None, int] | None = None
    evaluations: int = 0
    evaluation_due: bool = False


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def check(loader: Any, role: str, cap: str | None) -> None:
    """`cap` is the setting that an endless loader would need, if none is given."""
    if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes, dict)):
        raise ConfigError(
            f"The {role} loader is a {type(loader).__name__}.\n"
            "Give a DataLoader, or another iterable of batches."
        )
    if length(loader) == 0:
        raise empty(role)
    if cap is not None and length(loader) is None:
        raise ConfigError(
            f"The {role} loader has no length, so it may be endless, and there is no step limit."
            f"\nSet {cap}. If the loader does end, any larger number will do."
        )


def check_stream(loader: Any, role: str) -> None:
    """A loader without a length is tried, unless that would use it up or leave it running."""
    if length(loader) is None and not (isinstance(loader, Iterator) or _is_persistent(loader)):
        with random_state.kept(loader), nano_accel.local():
            if next(iter(loader), END) is END:
                raise empty(role)


def empty(role: str) -> ConfigError:
    return ConfigError(
        f"The {role} loader is empty.\nCheck that it has data left, and that drop_last=True "
        "does not drop its only batch."
    )


def warm_up(loader: Any) -> None:
    """Persistent processes draw a seed only when they start, which the saved run had done."""
    if _is_persistent(loader):
        with random_state.kept(loader):
            counting.start(loader)


def _is_persistent(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


class Feed:
    """`own_batches` says that the workers read different batches."""

    def __init__(self, loader: Any, position: Position, own_batches: bool) -> None:
        self._loader, self._position, self._own_batches = loader, position, own_batches
        self._generators = RandomState(loader)
        self._batches: Iterator[Any] = iter(())
        self._length = length(loader)
        with nano_accel.local():
            self._whole_length = length(loader)
        round_robin = own_batches and isinstance(loader, DataLoader)
        self._stride = nano_accel.world_size() if round_robin else 1
        self._read = 0
        # Of the batch that was read last.
        self.samples = 0

    def resume(self, is_where_it_was: bool) -> None:
        """Goes to the saved place by reading up to it, since no sampler's state can be saved."""
        position = self._position
        if position.batches and is_where_it_was:
            self._batches, self._read = self._loader, position.batches
        elif position.batches:
            with random_state.kept(self._loader):
                found = self._replay()
            if not found:
                warnings.warn(
                    "The training loader does not give the batches that it gave before, so epoch "
                    f"{position.epoch + 1} starts again. If it is the same loader, seed it.",
                    NanoAccelWarning,
                    stacklevel=2,
                )
                position.steps = position.batches = self._read = 0
            elif self._own_batches:
                _reseed_by_rank()

    def _replay(self) -> bool:
        position, rank = self._position, nano_accel.rank()
        now = self._generators.state_dict()
        own = rank if self._own_batches and rank < len(position.start) else 0
        self._generators.load_state_dict(position.start[own])
        if self._start() != position.identity:
            return False
        self.next()
        after_first = self._generators.state_dict()
        while self._read < position.batches // self._stride and self.next() is not END:
            pass
        replayed = self._generators.state_dict()
        dataset = getattr(self._loader, "dataset", None)
        is_stream = dataset is None or isinstance(dataset, IterableDataset)
        if is_stream and any(
            not any(random_state.same(replayed[name], other[name]) for other in (after_first, now))
            for name in now
        ):
            warnings.warn(
                "The training stream draws from a global generator that training also draws from. "
                "If it shuffles with it, the rest of its order differs from an uninterrupted "
                "run's. Give it a generator of its own.",
                NanoAccelWarning,
                stacklevel=2,
            )
        return True

    def start_epoch(self) -> None:
        """Starts the loader, unless it is being read already."""
        if not self._read:
            own = self._generators.state_dict()
            self._position.start = nano_accel.all_gather(own) if self._own_batches else [own]
            self._position.identity = self._start()

    def _start(self) -> tuple[int | None, int]:
        for name in ("sampler", "batch_sampler", "dataset"):
            if set_epoch := getattr(getattr(self._loader, name, None), "set_epoch", None):
                set_epoch(self._position.epoch)
        rest = counting.start(self._loader)
        # Where the first round is uneven, a worker without a batch waits here for the all-gather.
        first = list(itertools.islice(rest, 1))
        self._batches = itertools.chain(first, rest)
        if rest is self._loader:
            self._loader = self._batches
        checksum = batches.checksum([counting.unpack(item)[0] for item in first])
        return self._whole_length, nano_accel.all_gather(checksum)[0]

    def next(self) -> Any:
        if (item := next(self._batches, END)) is END:
            return END
        self._read += 1
        batch, self.samples = counting.unpack(item)
        return batch

    def is_over(self, was_uneven: bool) -> bool:
        """If it seems to be, the loader is run out, as a plain loop runs it out."""
        if self._read == self._length or was_uneven:
            rest = list(itertools.islice(self._batches, 1))
            self._batches = itertools.chain(rest, self._batches) if rest else iter(())
            return not rest
        return False

    def record_step(self) -> None:
        self._position.steps += 1
        self._position.batches = self._read * self._stride

    def end_epoch(self) -> None:
        position = self._position
        position.epoch, position.steps = position.epoch + 1, 0
        if not isinstance(self._loader, Iterator):  # which can only go on, so its count does too
            position.start, position.identity, position.batches = [], None, 0
            self._batches, self._read = iter(()), 0


def _reseed_by_rank() -> None:
    """Workers without a saved state of their own would all draw worker 0's dropout masks."""
    rank = nano_accel.rank()
    states = nano_accel.all_gather(torch.get_rng_state())
    if 0 < rank < len(states) and torch.equal(states[rank], states[0]):
        random_state.seed(int(torch.randint(2**32, (rank + 1,))[rank]))
