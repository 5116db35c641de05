"""The `model_dir`: its lock, and which checkpoints it holds. Only worker 0 touches it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

import nano_accel
from nano_accel import ConfigError, NanoAccelError, NanoAccelWarning
from nano_accel.system import operating_system

# The workers of a run that was just killed may need a moment to go.
_LOCK_PATIENCE_SECONDS = 2.0
# On Windows, others can't read these.
_LOCKED_BYTES = 1
_held: set[int] = set()


def on_main(action: Callable[[], Any]) -> Any:
    """Every worker gets the result, or the error."""
    try:
        outcome = action() if nano_accel.is_main() else None
    except (NanoAccelError, OSError) as error:
        outcome = error
    own, outcome = outcome, nano_accel.all_gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise own or outcome
    return outcome


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"checkpoint_([0-9]+)\.pt", path.name)
    return int(match[1]) if match else None


class Folder:
    def __init__(self, path: Path, damaged: set[Path]) -> None:
        self.path, self.damaged = path, damaged

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so it ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            self._acquire(descriptor)
            _held.add(descriptor)
            for draft in self.path.glob(".checkpoint_*.tmp"):  # from a kill during a save
                draft.unlink(missing_ok=True)
            yield
        finally:
            _held.discard(descriptor)
            os.close(descriptor)

    def _acquire(self, descriptor: int) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        try:
            while not filelock.lock_descriptor(descriptor, blocking=False):
                if time.monotonic() > deadline:
                    os.lseek(descriptor, _LOCKED_BYTES, os.SEEK_SET)
                    holder = os.read(descriptor, 200).decode(errors="replace")
                    raise ConfigError(
                        f"Another run is using model_dir {self.path}{holder and f' ({holder})'}.\n"
                        "Wait for it to end, or give this run another model_dir."
                    )
                time.sleep(0.05)
        except OSError as error:
            _warn(f"{self.path} can't be locked ({error.strerror}). Start one run only.")
            return
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.lseek(descriptor, _LOCKED_BYTES, os.SEEK_SET)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def _unwritable(self, error: OSError) -> ConfigError:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        return ConfigError(
            f"model_dir {self.path} can't be written: {cause}.\nGive a folder that you can write."
        )

    def write_settings(self, text: str) -> None:
        """Under a name that the user's own file of settings is unlikely to have."""
        try:
            (self.path / "resolved_settings.yaml").write_text(text, encoding="utf-8")
        except OSError as error:
            raise self._unwritable(error) from None

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        try:  # not `glob`, to which a folder that can't be read is empty
            found = [(step_of(path), path) for path in self.path.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        ordered = sorted(((s, path) for s, path in found if s is not None), reverse=True)
        return [path for _, path in ordered if path not in self.damaged]

    def set_aside(self, after: int) -> None:
        """Another run's later checkpoints would be overwritten, or taken for this run's newest."""
        others = [path for path in self.checkpoints() if (step_of(path) or 0) > after]
        if others:
            folder = _unused(self.path / "earlier_run")
            folder.mkdir()
            for path in others:
                path.rename(folder / path.name)
            _warn(f"This run starts at step {after}, so later checkpoints were moved to {folder}.")

    def place_for(self, step: int) -> Path:
        path = self.path / f"checkpoint_{step}.pt"
        if path in self.damaged and path.exists():
            path.rename(_unused(path.with_name(f"{path.name}.damaged")))
        self.damaged.discard(path)
        return path

    def prune(self, keep: int | None, spared: Path | None) -> None:
        for path in self.checkpoints()[keep:] if keep else ():
            if path != spared:
                path.unlink(missing_ok=True)


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def _warn(message: str) -> None:
    warnings.warn(message, NanoAccelWarning, stacklevel=2)


def _release_in_child() -> None:
    """A loader's processes would keep the lock after the run had ended."""
    while _held:
        with open(os.devnull) as null:
            os.dup2(null.fileno(), _held.pop())


operating_system.after_fork(_release_in_child)
