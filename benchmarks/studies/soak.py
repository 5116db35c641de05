"""Calls with a random fault at a random moment: no hang, nothing left behind, no torn model.

    python -m benchmarks.studies.soak [--calls 200] [--seed 0] [--first 0]

The seed fixes each call's fault, phase and delay, so `--first N --calls 1` repeats call N.
The table gives the seconds from each fault to its exception, or from the caller's death to its
last worker's. Only an idle machine gives fair ones. In split mode a worker's death must raise
nothing, and the call must end with plain's weights.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import queue
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import ROOT
from benchmarks.reports import markdown
from benchmarks.studies.soak_caller import MODELS, PLACES, STEPS, Plan
from nano_accel.system import cpus

_HANG_SECONDS, _LEFT_SECONDS = 120, 5
# For each fault: how often it comes, the signal that makes it, and what the call must raise.
_FAULTS = {
    "raise": (5, None, "ArithmeticError"),
    "all raise": (2, None, "ArithmeticError"),
    "leave": (2, None, "DivergenceError"),
    "branch": (2, None, "DivergenceError"),
    "Ctrl-C": (6, signal.SIGINT, "KeyboardInterrupt"),
    "kill": (4, signal.SIGKILL, "WorkerError"),
    "crash": (1, signal.SIGSEGV, "WorkerError"),
    "freeze": (1, signal.SIGSTOP, "WorkerError"),
    "kill caller": (1, signal.SIGKILL, None),
}
_LONGEST_DELAYS = {"start-up": 2.5, "sending": 0.05, "training": 0.05, "write-back": 0.08}


def plan(seed: int, number: int) -> Plan:
    draw = random.Random(f"{seed} {number}")
    (fault,) = draw.choices(list(_FAULTS), [each[0] for each in _FAULTS.values()])
    (phase,) = draw.choices(list(_LONGEST_DELAYS), [1, 1, 4, 2])
    phase = phase if _FAULTS[fault][1] else "training"
    is_split = fault not in ("leave", "branch") and draw.random() < 0.75
    workers, backend = draw.choice(
        [(2, None), (2, None), (2, None if is_split else "gloo"), (3, None)]
    )
    place = PLACES[0] if fault == "leave" else draw.choice(PLACES)
    where = draw.randrange(is_split, workers), draw.randrange(STEPS), place
    phase = "training" if is_split and phase == "write-back" else phase
    delay = draw.uniform(0, _LONGEST_DELAYS[phase])
    return Plan(fault, phase, delay, *where, draw.choice(MODELS), workers, backend, is_split)


SHARED = Path("/dev/shm")


class Ending(NamedTuple):
    plan: Plan
    how: str
    # After the fault. None if that came too late, or found no worker.
    seconds: float | None
    wrong: list[str]


class Caller:
    """Runs soak_caller.py in `folder`, which is also where its temporary files would go."""

    def __init__(self, folder: Path) -> None:
        self.mark = f"{os.getpid()} {time.time()}"
        root = str(ROOT)
        environment = {"PYTHONPATH": root, "TMPDIR": str(folder), "SOAK_RUN": self.mark}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.studies.soak_caller"],
            cwd=folder,
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.fault_at: float | None = None
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self._lines.put(line.strip())
        self._lines.put(None)

    def call(self, plan: Plan) -> dict[str, Any] | None:
        """The caller's account of the call; None if it died. Raises `queue.Empty` on a hang."""
        print(json.dumps(plan), file=self.process.stdin, flush=True)
        number, self.fault_at = _FAULTS[plan.fault][1], None
        while (line := self._lines.get(timeout=_HANG_SECONDS)) is not None:
            if line.startswith("{"):
                account: dict[str, Any] = json.loads(line)
                if plan.fault != "kill caller" or self.fault_at is None:
                    return account
            if line == plan.phase and number is None:
                self.fault_at = time.monotonic()
            elif line == plan.phase and number is not None:
                time.sleep(plan.delay)
                victim = self._victim(plan)
                if victim is not None:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim.send_signal(number)
                        self.fault_at = time.monotonic()
        return None

    def _victim(self, plan: Plan) -> psutil.Process | None:
        caller = psutil.Process(self.process.pid)
        if plan.fault in ("Ctrl-C", "kill caller"):
            return caller
        workers = []
        for child in sorted(caller.children(), key=lambda child: (child.create_time(), child.pid)):
            with contextlib.suppress(psutil.Error):
                if child.environ().get("SOAK_POOL") == plan.pool:
                    workers.append(child)
        place = plan.rank - plan.is_split  # there the caller is worker 0
        return workers[place] if place < len(workers) else None

    def family(self) -> Iterator[psutil.Process]:
        """Every living process that came from this caller, orphans included."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SOAK_RUN") == self.mark:
                    yield process

    def strays(self, ended: bool) -> list[psutil.Process]:
        """Processes that should be gone. While the caller lives, its warm workers may stay."""
        deadline = time.monotonic() + _LEFT_SECONDS
        while True:
            found = []
            for process in self.family():
                with contextlib.suppress(psutil.Error):
                    if ended or self.process.pid not in (process.pid, process.ppid()):
                        found.append(process)
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.05)

    def end(self) -> list[psutil.Process]:
        self.process.kill()
        self.process.wait()
        left = self.strays(ended=True)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return left


def complaints(plan: Plan, account: dict[str, Any]) -> Iterator[str]:
    held, raised, (_, number, expected) = account["held"], account["raised"], _FAULTS[plan.fault]
    warned = account["warned"]
    if plan.is_split and expected == "WorkerError":
        expected, warned = (
            None,
            warned[:-1] if "Nothing is lost" in "".join(warned[-1:]) else warned,
        )
    if held is None:
        # A function that runs in the caller is interrupted wherever the plain one would be.
        yield from ["a torn model"] * (not (plan.is_split and account["was_in_step"]))
    elif account["named"] not in (None, held):
        yield f"the error names step {account['named']}, but the objects hold step {held}"
    elif raised is None and held != STEPS:
        yield f"it returned after {held} steps"
    elif plan.fault == "all raise" and held != plan.step + (plan.place == PLACES[-1]):
        yield f"the objects hold step {held}"
    elif number is None and held < plan.step:
        yield f"steps were lost: the objects hold step {held}"
    if raised != expected and not (number and raised is None):  # a signal may come too late
        yield f"it raised {raised}"
    yield from (f"it warned: {message}" for message in dict.fromkeys(warned))


def soak(seed: int, numbers: range, folder: Path) -> Iterator[Ending]:
    caller, shared = Caller(folder), set(SHARED.glob("*"))
    try:
        for number in numbers:
            chosen, wrong, account = plan(seed, number), [], None
            try:
                account = caller.call(chosen)
            except queue.Empty:
                wrong.append("a hang")
            fault_at = caller.fault_at
            if account is None:
                wrong += [] if chosen.fault == "kill caller" or wrong else ["the caller died"]
                left, how, ended_at = caller.end(), "killed", time.monotonic()
                caller = Caller(folder)
            else:
                how, ended_at = account["raised"] or "returned", account["ended_at"]
                wrong += (f"{each}: {account['text']}" for each in complaints(chosen, account))
                left = caller.strays(ended=False)
            wrong += (f"process {process.pid} is left" for process in left)
            # PyTorch's optimizers make these folders in a plain call too.
            usual = {file.parent for file in folder.glob("*/_remote_module_*.py")}
            usual |= {folder / "model.pt", *folder.glob("torchinductor_*"), *shared}
            files = {*folder.iterdir(), *SHARED.glob("*")} - usual
            wrong += (f"{path} is left" for path in files)
            shared |= files
            seconds = None if fault_at is None or how == "returned" else max(ended_at - fault_at, 0)
            yield Ending(chosen, how, seconds, wrong)
    finally:
        if left := caller.end():
            raise SystemExit(f"These outlived their caller: {left}")


def _summary(endings: list[Ending]) -> list[str]:
    counts = collections.Counter(ending.how for ending in endings).most_common()
    seconds = [ending.seconds for ending in endings if ending.seconds is not None]
    figures = (f"{pick(seconds):.2f}" if seconds else "" for pick in (statistics.median, max))
    return [", ".join(f"{count} {how}" for how, count in counts), *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--calls", 200), ("--seed", 0), ("--first", 0)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    numbers = range(options.first, options.first + options.calls)
    endings = []
    with tempfile.TemporaryDirectory() as folder:
        for done, ending in enumerate(soak(options.seed, numbers, Path(folder))):
            endings.append(ending)
            after = "" if ending.seconds is None else f"after {ending.seconds:.2f} s"
            print(numbers[done], *ending.plan[:2], "->", ending.how, after, file=sys.stderr)
            if ending.wrong:
                print(f"call {numbers[done]}: {ending.plan}", *ending.wrong, sep="\n  ", flush=True)
    rows = [
        [f"{mode}: {fault}", *_summary(own)]
        for mode, is_split in (("split", True), ("whole batches", False))
        for fault in _FAULTS
        if (own := [e for e in endings if (e.plan.fault, e.plan.is_split) == (fault, is_split)])
    ]
    failed = sum(bool(ending.wrong) for ending in endings)
    print(cpus.name(), markdown.table(["fault", "endings", "median s", "worst s"], rows), sep="\n")
    print(f"{failed} of {len(numbers)} calls went wrong")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
