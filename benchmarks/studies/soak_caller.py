"""The process that the soak run tortures: it makes the calls, and checks its objects after each."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import nano_accel
from nano_accel.distributed.ddp.transfer import periodic_writeback

STEPS = 24
PLACES = ("before forward", "before backward", "before step", "after step")
MODELS = ("small", "large", "table")


class Plan(NamedTuple):
    fault: str
    # "start-up", "sending", "training" or "write-back", and how many seconds into it.
    phase: str
    delay: float
    rank: int
    step: int
    place: str
    model: str
    workers: int
    backend: str | None
    is_split: bool

    @property
    def pool(self) -> str:
        return f"{self.workers} {self.backend} {self.is_split}"


def train(model: nn.Module, optimizer: Any, batches: Iterable[Tensor], plan: Plan | None) -> None:
    def passing(step: int, place: str) -> bool:
        """Makes the faults that come from inside. True if this worker is to leave the loop."""
        if plan is None or (step, place) != (plan.step, plan.place):
            return False
        print("training", flush=True)
        is_chosen = plan.is_split or nano_accel.rank() == plan.rank
        if plan.fault == "all raise" or (plan.fault == "raise" and is_chosen):
            raise ArithmeticError("planned")
        if plan.fault == "branch" and nano_accel.rank() == plan.rank:
            nano_accel.barrier()
        return plan.fault == "leave" and nano_accel.rank() == plan.rank

    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        if passing(step, "before forward"):
            return
        loss = (model(batch) - 1).square().mean()
        passing(step, "before backward")
        loss.backward()
        passing(step, "before step")
        optimizer.step()
        passing(step, "after step")
        # Only the caller can remove the draft of a worker that is killed while it saves.
        if plan is not None and plan.fault != "kill caller" and step % 8 == 7:
            torch.save(model.state_dict(), "model.pt")
    if plan is not None:
        print("write-back", flush=True)


@functools.cache
def _task(name: str) -> tuple[nn.Module, list[Tensor], list[Tensor]]:
    """A model, its batches, and a digest of the plain call's state after each number of steps."""
    torch.manual_seed(0)
    width = 1100 if name == "large" else 16  # large enough for the workers to share the step
    first = nn.Embedding(2000, 512) if name == "table" else nn.Linear(512, 512)
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(512, width), nn.Linear(width, 2)).double()
    shape = STEPS, 12
    data = torch.randint(2000, shape) if name == "table" else torch.randn(*shape, 512).double()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), eps=1e-4)
    digests = [_digest(optimizer)]
    for batch in data:
        train(plain, optimizer, [batch], None)
        digests.append(_digest(optimizer))
    return model, list(data), digests


def _digest(optimizer: torch.optim.Optimizer) -> Tensor:
    sums = []
    for parameter in optimizer.param_groups[0]["params"]:
        state = optimizer.state.get(parameter, {})
        for tensor in (parameter, *map(state.get, ("step", "exp_avg", "exp_avg_sq"))):
            sums.append(0.0 if tensor is None else tensor.detach().abs().sum().item())
    return torch.tensor(sums, dtype=torch.float64)


def _warm_up(model: nn.Module, batches: Iterable[Tensor]) -> None:
    for batch in batches:
        model(batch)


def call(plan: Plan) -> dict[str, Any]:
    """What the call raised, the step that the objects hold (None if torn), and the one named."""
    start, batches, digests = _task(plan.model)
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-4)
    flags: Any = {
        "num_processes": plan.workers,
        "process_group_backend": plan.backend,
        "shard_embeddings": plan.model == "table",
        "split_batches": plan.is_split,
        "auto_lr": False,
        "disable": "tuning",
    }
    # With whole batches every worker gets the same one, so the result is plain's there too.
    repeated: Any = [x for x in batches for _ in range(1 if plan.is_split else plan.workers)]
    timeout = 3 if plan.fault == "freeze" else None
    os.environ["SOAK_POOL"] = plan.pool  # marks the workers that start now
    if plan.phase == "start-up":
        nano_accel.shutdown()
    else:
        with warnings.catch_warnings(action="ignore"):  # a late fault may have left a worker dead
            warm_up = nano_accel.accelerate(timeout=3, **flags)(_warm_up)
            warm_up(model, DataLoader(repeated[: plan.workers], None))
    raised, text, warned, was_in_step = None, "", list[str](), False
    warnings.showwarning = lambda message, *_, **__: warned.append(str(message))
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            print("start-up\nsending", flush=True)
            fast = nano_accel.accelerate(timeout=timeout, **flags)(train)
            fast(model, optimizer, DataLoader(repeated, None), plan)
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)  # one that comes too late
    except BaseException as error:
        raised = type(error).__name__
        was_in_step = "optimizer.step()" in "".join(traceback.format_exception(error))
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    ended_at, now = time.monotonic(), _digest(optimizer)
    held = [n for n, then in enumerate(digests) if torch.allclose(now, then, 1e-8, 1e-12)]
    named = re.search(r"objects hold step (\d+)", text)
    return {
        "raised": raised,
        "text": text,
        "warned": warned,
        "was_in_step": was_in_step,
        "ended_at": ended_at,
        "held": held[0] if held else None,
        "named": named and int(named[1]),
    }


if __name__ == "__main__":
    periodic_writeback.SECONDS = 0.15  # so that faults also meet periodic write-backs
    warnings.simplefilter("always", nano_accel.NanoAccelWarning)
    for line in sys.stdin:
        print(json.dumps(call(Plan(*json.loads(line)))), flush=True)
