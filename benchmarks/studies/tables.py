"""Split embedding tables in whole-batch mode: a worker's peak memory, and the bytes in a step."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import nano_accel
from benchmarks.reports import markdown
from benchmarks.timing import memory
from nano_accel import accelerate
from nano_accel.hooks.chain import Order
from nano_accel.passes import Job, Pass
from nano_accel.system import cpus
from nano_accel.system.patching import patched

_WIDTH, _BATCH, _IDS = 64, 512, 8
_WHOLE: Any = {"split_batches": False, "auto_lr": False}
Batches = Iterable[tuple[Tensor, Tensor]]


def _build(rows: int, steps: int, stride: int = 1) -> tuple[nn.Module, Any, Batches]:
    """The ids are multiples of `stride`, so a table that much larger sees as many distinct ones."""
    torch.manual_seed(0)
    ids = torch.randint(rows // stride, (steps, _BATCH, _IDS)) * stride
    model = nn.Sequential(nn.Embedding(rows, _WIDTH), nn.Flatten(), nn.Linear(_IDS * _WIDTH, 1))
    batches: Any = list(zip(ids, torch.randn(steps, _BATCH, 1), strict=True))
    return model, torch.optim.Adam(model.parameters()), DataLoader(batches, None)


def _train(model: nn.Module, optimizer: Any, batches: Batches) -> None:
    for ids, targets in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(ids), targets).backward()
        optimizer.step()


def _idle_size() -> int:
    memory.forget_peak()
    return memory.own_peak()


def _ddp_worker(rank: int, processes: int, rows: int, folder: str, results: Any) -> None:
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(os.path.join(folder, "store"), processes)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=processes)

    def train(rows: int) -> None:
        model, optimizer, batches = _build(rows, 3)
        own = [(ids[rank::processes], targets[rank::processes]) for ids, targets in batches]
        _train(DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer, own)

    train(100)
    idle = _idle_size()
    train(rows)
    results.put(memory.own_peak() - idle)
    torch.distributed.destroy_process_group()


def peak_of_ddp(rows: int, processes: int) -> int:
    """The least over its workers."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_ddp_worker, (processes, rows, folder, results), processes)
    return min(results.get() for _ in range(processes))


def peaks_of_ours(rows: int, processes: int) -> Iterator[list[int]]:
    """Each worker's, from sending to write-back: in a first call, and then in a second."""
    fast = accelerate(num_processes=processes, shard_embeddings=True, **_WHOLE)

    def in_each_worker(read: Callable[[], int]) -> list[int]:
        return fast(lambda _: nano_accel.all_gather(read()))(_build(1, 1)[2])

    fast(_train)(*_build(100, 3 * processes))
    idle, objects = in_each_worker(_idle_size), _build(rows, 3 * processes)
    for _ in range(2):
        fast(_train)(*objects)
        yield [
            peak - size for peak, size in zip(in_each_worker(memory.own_peak), idle, strict=True)
        ]
        in_each_worker(_idle_size)
    nano_accel.shutdown()


class CountBytes(Pass):
    """Adds up what all the workers lay out for each other, from one step to the next."""

    name = "count_bytes"

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[None]:
        group, steps = job.group, [0]
        assert group is not None

        def counting(owner: Any, name: str, size: Callable[[Any], int]) -> Any:
            plain = getattr(owner, name)

            def counted(data: Any, *args: Any) -> Any:
                steps[-1] += size(data)
                return plain(data, *args)

            return patched(owner, name, counted)

        @contextlib.contextmanager
        def step(optimizer: Any, has_closure: bool) -> Iterator[None]:
            yield
            steps.append(0)

        def size(tensors: Sequence[Tensor]) -> int:
            return sum(tensor.nbytes for tensor in tensors)

        job.hooks.steps.add(Order.COMPILED_BACKWARD, step)  # free, and outside the passes
        with (
            counting(group, "all_gather", size),
            counting(group, "all_reduce", lambda tensors: size(tensors) * group.size),
            counting(group.transport, "barrier", lambda note: len(note) * group.size),
        ):
            yield
        job.report.applied[self.name] = str(steps[-2])


def bytes_in_a_step(rows: int, scale: int, processes: int, split: bool) -> int:
    """In the third step, with a table of `scale` times `rows`."""
    train = accelerate(
        _train, num_processes=processes, shard_embeddings=split, passes=CountBytes(), **_WHOLE
    )
    train(*_build(rows * scale, 3 * processes, scale))
    return int(train.report.applied[CountBytes.name])


def _memory(arguments: argparse.Namespace) -> str:
    rows = int(arguments.gigabytes * 1e9) // (4 * _WIDTH)
    # A DDP worker holds the same whatever their number, and four of them may not fit.
    ddp = peak_of_ddp(rows, 2)
    lines = [["DDP", f"{ddp / 1e9:.2f}", "100%"]]
    for call, peaks in enumerate(peaks_of_ours(rows, 4), 1):
        each = ", ".join(f"{peak / 1e9:.2f}" for peak in peaks)
        lines.append([f"split over 4, call {call}", each, f"{max(peaks) / ddp:.0%}"])
    head = [f"{arguments.gigabytes:g} GB table, Adam", "peak above idle, GB", "largest, of DDP's"]
    return markdown.table(head, lines)


def _bytes(arguments: argparse.Namespace) -> str:
    rows = arguments.rows
    lines = [
        [name, *(f"{bytes_in_a_step(rows, scale, 2, split):,}" for scale in (1, 10))]
        for name, split in (("split", True), ("unsplit", False))
    ]
    nano_accel.shutdown()
    return markdown.table(["bytes in a step", f"{rows:,} rows", f"{10 * rows:,} rows"], lines)


def main(words: Sequence[str] | None = None) -> None:
    parts = {"memory": _memory, "bytes": _bytes}
    parser = argparse.ArgumentParser("python -m benchmarks.studies.tables", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=parts)
    add("--gigabytes", type=float, default=1, help="memory: the table; it needs 16 times as much")
    add("--rows", type=int, default=100_000, help="bytes: the smaller table")
    arguments = parser.parse_args(words)
    print(f"{cpus.name()}, torch {torch.__version__}")
    for part in arguments.parts:
        print(f"\n{parts[part](arguments)}", flush=True)


if __name__ == "__main__":
    main()
