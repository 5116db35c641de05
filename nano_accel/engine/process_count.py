"""Autotunes `num_processes="auto"` by timing the model on one worker's shard of a batch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from nano_accel.autotune import timer
from nano_accel.config.flags import Config
from nano_accel.engine import execute
from nano_accel.engine.job import Job
from nano_accel.hooks.calls import Args, Kwargs
from nano_accel.passes import dry_run
from nano_accel.system import cpus, object_graph, pytree
from nano_accel.system.rollback import Rollback

# What splitting costs a step: a fixed part, and so many copies of the gradients.
_FIXED_SECONDS, _COPIES = 0.003, 4
# A shard is timed alone, with all the memory bandwidth, and in PyTorch's slower kernels, beside
# which splitting looks cheap. So more workers must win by this much.
_MARGIN = 1.3
# More workers must win this many repeats, so that a busy moment decides nothing.
_REPEATS = 2
_LONGEST_CONTAINER = 1000


def measured(job: Job) -> tuple[int, str]:
    """The count, and how it was found. Where it can't be measured it is 1, which is never wrong."""
    cores = len(cpus.assign(1, None)[0])
    loader = next(filter(_can_be_sampled, job.loaders), None)
    if cores == 1:
        return 1, "there is one core"
    if loader is None or not job.modules:
        return 1, "no model, or no DataLoader with a batch size, was found to measure with"
    model = max(job.modules, key=lambda module: sum(map(_bytes, module.parameters())))
    try:
        shape = dry_run.described(model, pytree.tensors(_first(loader, 1)))
        flags = f"batch {loader.batch_size}, {job.config.precision}, {cores} cores"
        tuning_key = f"processes for {shape}, {flags}".replace("torch.", "")
        counts = [str(1 << power) for power in range(cores.bit_length())] + [str(cores)]
        measure = functools.partial(_fastest, job.config, model, loader, counts, cores)
        with job.tuner.measuring():
            return int(job.tuner.choose(tuning_key, counts, measure)), "measured once, and cached"
    except Exception as error:
        return 1, f"the model could not be tried on the loader's batch: {error!r:.200}"
    finally:
        job.tuner.choices.clear()


def _can_be_sampled(loader: DataLoader[Any]) -> bool:
    return loader.batch_size is not None and not isinstance(loader.dataset, IterableDataset)


def _first(loader: DataLoader[Any], count: int) -> Any:
    """A batch of the first samples. The dataset and the generators stay as they were."""
    dataset: Any = loader.dataset

    def is_small(node: Any) -> bool:
        return not isinstance(node, (list, tuple, dict, set)) or len(node) <= _LONGEST_CONTAINER

    parts = object_graph.walk([("loader", (dataset, loader.collate_fn))], is_small)
    rollback = Rollback(node for _, node in parts if is_small(node))
    try:
        return loader.collate_fn([dataset[index] for index in range(min(count, len(dataset)))])
    finally:
        rollback.restore()


def _guesses(batch: Any) -> Iterator[tuple[Args, Kwargs]]:
    """How loops usually give a batch to the model."""
    if isinstance(batch, Mapping):
        yield (), dict(batch)
    elif isinstance(batch, (list, tuple)):
        yield from ((tuple(batch[:count]), {}) for count in range(1, len(batch) + 1))
    yield (batch,), {}


def _fastest(
    config: Config, model: nn.Module, loader: DataLoader[Any], counts: list[str], cores: int
) -> str:
    lowered = config.precision is torch.bfloat16 and cpus.has_native(torch.bfloat16)
    precision = torch.bfloat16 if lowered and _is_float32(model) else None
    alone = Config(precision=precision, channels_last=config.channels_last, disable=("tuning",))
    batch, threads = loader.batch_size or 1, torch.get_num_threads()
    best: dict[int, float] = {}
    try:
        for _ in range(_REPEATS):
            for count in (count for count in map(int, dict.fromkeys(counts)) if count <= batch):
                torch.set_num_threads(cores // count)
                shard = _first(loader, -(-batch // count))
                seconds = execute.run(Job(alone, [model]), _step, (model, shard), {})
                if count > 1:
                    seconds = (seconds + _FIXED_SECONDS + _COPIES * _copy_seconds(model)) * _MARGIN
                best[count] = min(seconds, best.get(count, seconds))
                if seconds > 1.5 * min(best.values()):
                    break
            if min(best, key=best.__getitem__) == 1:
                break  # which is never far wrong
    finally:
        torch.set_num_threads(threads)
    return str(min(best, key=best.__getitem__))


def _step(model: nn.Module, batch: Any) -> float:
    errors = []
    for args, kwargs in _guesses(batch):
        try:
            return dry_run.times(model, args, kwargs, {"": lambda a, k: model(*a, **k)})[""]
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _copy_seconds(model: nn.Module) -> float:
    source, target = torch.ones(2, 16 << 20, dtype=torch.uint8)
    seconds = timer.times({"": lambda: target.copy_(source)})[""]
    return seconds * sum(_bytes(p) for p in model.parameters() if p.requires_grad) / len(source)


def _is_float32(model: nn.Module) -> bool:
    return all(parameter.dtype is torch.float32 for parameter in model.parameters())


def _bytes(parameter: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.nbytes
