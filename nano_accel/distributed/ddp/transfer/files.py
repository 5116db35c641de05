"""Keeps workers that run the same code from writing over each other's files."""

from __future__ import annotations

import builtins
import collections
import contextlib
import fcntl
import functools
import hashlib
import io
import os
import secrets
import shutil
import struct
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nano_accel.distributed.comm.transport import Transport
from nano_accel.engine import execute
from nano_accel.hooks import patches
from nano_accel.system.patching import patched

# The hash of a path, and when it was last saved: the transport's round, and the count within it.
_ENTRY = struct.Struct("16sQQ")
_ENTRIES = 1 << 16
# After the entries, for each worker, the folder of the draft that it is writing.
_DRAFTS, _PATH_BYTES = _ENTRIES * _ENTRY.size, 4096
_FILE_ERRORS = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError
_ADVICE = (
    "Every worker runs the whole function, so another may have made, moved or removed this file "
    "first.\nChange files under `if nano_accel.is_main():`, and call `nano_accel.barrier()` "
    "before the others read them."
)


class Files:
    """Replaces `torch.save` and `open` in a worker. `ledger` is a file that the workers share."""

    def __init__(self, transport: Transport, ledger: int) -> None:
        self._transport, self._ledger, self._pid = transport, ledger, os.getpid()
        self._saves: collections.Counter[tuple[str, int]] = collections.Counter()
        self._written: set[str] | None = None
        self._alike = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Before a call is unpickled, or `from torch import save` would give the plain one."""
        save, opening = self._saving_once(torch.save), self._noting_writes(open)
        with (
            patches.wrap("save", lambda _: save),
            patches.wrap("serialization.save", lambda _: save),
            patched(builtins, "open", opening),
            patched(io, "open", opening),
        ):
            yield

    @contextlib.contextmanager
    def watching(self, written: set[str], alike: bool) -> Iterator[None]:
        """`alike` says that all the workers hold the same values, so any of them may save."""
        self._saves.clear()
        self._written, self._alike = written, alike
        try:
            yield
        except Exception as error:
            add_advice(error)
            raise
        finally:
            self._written = None

    def _saving_once(self, save: Callable[..., None]) -> Any:
        @functools.wraps(save)
        def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            def write(target: Any) -> None:
                save(obj, target, *args, **kwargs)

            shared = self._written is not None and os.getpid() == self._pid
            path = os.path.realpath(f) if shared and isinstance(f, (str, os.PathLike)) else None
            if path is not None and _can_replace(path):
                self._save(path, write)
            else:
                write(f)

        return saving

    def _save(self, path: str, write: Callable[[str], None]) -> None:
        """The first worker to get here writes. Those that come meanwhile wait for the file."""
        rounds = self._transport.rounds
        self._saves[path, rounds] += 1
        moment = rounds, self._saves[path, rounds]
        digest = hashlib.blake2b(os.fsencode(path), digest_size=16).digest()
        offset = int.from_bytes(digest) % _ENTRIES * _ENTRY.size
        running = execute.current()
        group = running.job.group if running else None
        with contextlib.ExitStack() as stack:
            # Pickling may ask the other workers for rows, so none may be waiting for the lock.
            early = group is not None and group.answer is not None
            draft = stack.enter_context(self._draft(path, write)) if early else None
            stack.callback(fcntl.lockf, self._ledger, fcntl.LOCK_UN, _ENTRY.size, offset)
            with self._transport.waiting():
                fcntl.lockf(self._ledger, fcntl.LOCK_EX, _ENTRY.size, offset)
            entry = os.pread(self._ledger, _ENTRY.size, offset).ljust(_ENTRY.size, b"\0")
            owner, *last = _ENTRY.unpack(entry)
            if owner == digest and os.path.exists(path):
                has_last_word = self._transport.rank == 0 and not self._alike
                if tuple(last) > moment or (tuple(last) == moment and not has_last_word):
                    return
            os.replace(draft or stack.enter_context(self._draft(path, write)), path)
            os.pwrite(self._ledger, _ENTRY.pack(digest, *moment), offset)

    @contextlib.contextmanager
    def _draft(self, path: str, write: Callable[[str], None]) -> Iterator[str]:
        # In a folder of its own, because the file's name is stored inside it.
        folder = os.path.join(os.path.dirname(path), f".saving-{secrets.token_hex(8)}")
        place = _DRAFTS + self._transport.rank * _PATH_BYTES
        os.pwrite(self._ledger, os.fsencode(folder) + b"\0", place)
        try:
            os.mkdir(folder, 0o700)
            draft = os.path.join(folder, os.path.basename(path))
            write(draft)
            if os.path.exists(path):
                shutil.copymode(path, draft)
            yield draft
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _noting_writes(self, plain_open: Callable[..., Any]) -> Any:
        @functools.wraps(plain_open)
        def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, (str, bytes, os.PathLike)) and set(mode) & set("wax+"):
                path = os.path.realpath(os.fsdecode(file))
                by_logging = sys._getframe(1).f_globals is vars(sys.modules["logging"])
                if by_logging or os.path.basename(path).startswith("events.out.tfevents"):
                    if self._transport.rank != 0:
                        return plain_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)
                elif self._written is not None and not path.startswith(("/dev/", "/proc/")):
                    self._written.add(path)
            return plain_open(file, mode, *args, **kwargs)

        return opening


def _can_replace(path: str) -> bool:
    ordinary = not os.path.exists(path) or (os.path.isfile(path) and os.access(path, os.W_OK))
    return ordinary and os.access(os.path.dirname(path), os.W_OK)


def add_advice(error: BaseException) -> None:
    """Adds a note that names `is_main()`, if `error` or one of its causes is about a file."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is each for each in chain):
        chain.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    if any(map(_is_about_a_file, chain)) and _ADVICE not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # a frozen dataclass takes no note
            error.add_note(_ADVICE)


def _is_about_a_file(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.filename is not None or isinstance(error, (*_FILE_ERRORS, shutil.Error))
    # How `torch.save` reports a missing folder, and `torch.load` a file that is half written.
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_torchs = files[-1:] == [torch.serialization.__file__]
    return is_torchs and isinstance(error, (RuntimeError, EOFError))


def remove_drafts(ledger: int, workers: int) -> None:
    """In the caller: removes what workers were saving when they were killed."""
    for rank in range(workers):
        folder = os.pread(ledger, _PATH_BYTES, _DRAFTS + rank * _PATH_BYTES).partition(b"\0")[0]
        if os.path.basename(folder).startswith(b".saving-"):
            shutil.rmtree(folder, ignore_errors=True)


def clash(written: list[set[str]]) -> str | None:
    """The warning for files that several workers wrote."""
    counts = collections.Counter(path for paths in written for path in paths)
    paths = sorted(path for path, n in counts.items() if n > 1 and not path.endswith(".lock"))
    if not paths:
        return None
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return (
        f"Several workers wrote {', '.join(paths[:3])}{more}, so the contents may be repeated or "
        "mixed. Write it under `if nano_accel.is_main():`."
    )
