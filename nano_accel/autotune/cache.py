"""The choices made on this kind of machine, on disk.

Each is a file with the key and the choice. It gets its name by a hard link, which is atomic and
fails if the name exists, so no crash can damage the cache.

A choice that was measured on a busy machine is provisional. Workers must still agree on it, so it
goes in a folder that its process holds a lock on. It ends with the last process that has used it.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch

from nano_accel.system import cpus, native_library, operating_system

_FEATURES = ("avx2", "avx512f", "avx512_vbmi2", "avx512_bf16", "avx512_fp16", "amx_bf16", "sve")
_MACHINE, _IDENTITY, _PROVISIONAL, _LOCK = "machine", ".identity", ".provisional", ".lock"
# Stands in where the folder can't be written.
_remembered: dict[str, str] = {}
# With the process id, names this process's folder of provisional choices.
_TOKEN = secrets.token_hex(8)


def machine() -> str:
    """A name for all that decides which candidate is fastest, but the call itself."""
    library = native_library.loaded()
    kernels = library and (library.version, library.variant)
    # Virtual machines with one CPU name may offer different instructions.
    described = f"{cpus.name()} {[*filter(cpus.has, _FEATURES)]} {torch.__version__} {kernels}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def folder() -> Path | None:
    """None unless it is this user's alone: the choices in it change how results round."""
    ours = Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "nano_accel")
    try:
        for path in (ours, ours / machine()):
            path.mkdir(0o700, parents=True, exist_ok=True)
            if not operating_system.is_private(path):
                return None
    except OSError:
        return None
    return path


def look_up(key: str) -> str | None:
    place = folder()
    if choice := _read(place, key):
        return choice
    with _locked(place) as can_lock:
        return _find(place, key, can_lock)


def publish(key: str, choice: str, provisional: bool = False) -> str:
    """Gives the choice that holds: another process may have been first."""
    place = folder()
    with _locked(place) as can_lock:
        return _find(place, key, can_lock) or _store(place, key, choice, provisional and can_lock)


def identity() -> str | None:
    """Equal in processes that share the folder. None if it can't be written."""
    return _link(folder(), _IDENTITY, secrets.token_hex(8))


def choices() -> dict[str, str]:
    """Every choice in force on this machine, for a checkpoint."""
    place, provisional = folder(), {}
    with _locked(place) as can_lock:
        for each in _provisional_folders(place) if can_lock else ():
            provisional.update(_read_all(each))
    found = {**_remembered, **provisional, **_read_all(place), _MACHINE: machine()}
    return found | ({_PROVISIONAL: "\n".join(sorted(provisional))} if provisional else {})


def adopt(stored: Mapping[str, str]) -> None:
    """Puts a checkpoint's choices in force. Those for another machine or library mean nothing."""
    if stored.get(_MACHINE) != machine():
        return
    place, provisional = folder(), stored.get(_PROVISIONAL, "").split("\n")
    with _locked(place) as can_lock:
        places = [place, *(_provisional_folders(place) if can_lock else ())] if place else []
        for key, choice in stored.items():
            if key in (_MACHINE, _PROVISIONAL, _IDENTITY) or _read(place, key) == choice:
                continue
            _remembered.pop(key, None)
            for each in places:
                with contextlib.suppress(OSError):
                    _file(each, key).unlink()
            _store(place, key, choice, can_lock and key in provisional)
    for each in [*_listeners.values()]:
        each.clear()


# The choices that running calls keep at hand, which `adopt` outdates.
_listeners: dict[object, MutableMapping[Any, Any]] = {}


@contextlib.contextmanager
def kept_current(table: MutableMapping[Any, Any]) -> Iterator[None]:
    """Inside, it is emptied whenever other choices are put in force."""
    _listeners[key := object()] = table
    try:
        yield
    finally:
        _listeners.pop(key, None)


def _find(place: Path | None, key: str, can_lock: bool) -> str | None:
    if choice := _read(place, key):
        return choice
    for each in _provisional_folders(place) if can_lock else ():
        if choice := _read(each, key):
            # Its process may end before our other workers have asked.
            return _store(place, key, choice, provisional=True)
    # The other workers can't see what was remembered while the folder could not be written.
    return _store(place, key, _remembered[key], can_lock) if key in _remembered else None


def _store(place: Path | None, key: str, choice: str, provisional: bool) -> str:
    try:
        place = _own_folder(place) if place and provisional else place
    except OSError:
        place = None
    if linked := _link(place, key, choice):
        _remembered.pop(key, None)
    return linked or _remembered.setdefault(key, choice)


@contextlib.contextmanager
def _locked(place: Path | None) -> Iterator[bool]:
    """Yields False where there are no locks, and so no provisional choices."""
    with contextlib.ExitStack() as stack:
        can_lock = False
        if place is not None:
            with contextlib.suppress(OSError):
                file = stack.enter_context((place / _LOCK).open("a"))
                can_lock = filelock.lock_descriptor(file.fileno(), poll_interval=0.001)
                stack.callback(filelock.unlock_descriptor, file.fileno())  # a fork may have a copy
        yield can_lock


def _own_folder(place: Path) -> Path:
    own = place / _PROVISIONAL / f"{_TOKEN}-{os.getpid()}"
    if not own.exists():
        own.mkdir(parents=True)
        # Never closed: the lock ends with the process, however that ends.
        filelock.lock_descriptor(os.open(own / _LOCK, os.O_CREAT | os.O_WRONLY, 0o600))
        atexit.register(_remove_own, own, os.getpid())
    return own


def _remove_own(own: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(own, ignore_errors=True)


def _provisional_folders(place: Path | None) -> list[Path]:
    """Those of living processes. It removes the others."""
    held = []
    for each in (place / _PROVISIONAL).glob("*") if place else ():
        is_free = False
        with contextlib.suppress(OSError), (each / _LOCK).open("a") as file:
            is_free = filelock.lock_descriptor(file.fileno(), blocking=False)
        if is_free:
            shutil.rmtree(each, ignore_errors=True)
        else:
            held.append(each)
    return held


def _read_all(place: Path | None) -> dict[str, str]:
    entries = filter(None, map(_entry, place.glob("*.json") if place else ()))
    return {key: choice for key, choice in entries if key != _IDENTITY}


def _read(place: Path | None, key: str) -> str | None:
    entry = place and _entry(_file(place, key))
    return entry[1] if entry else None


def _file(place: Path, key: str) -> Path:
    return place / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.json"


def _entry(file: Path) -> tuple[str, str] | None:
    try:
        key, choice = json.loads(file.read_bytes())
    except OSError:
        return None
    except (ValueError, TypeError):  # as a power cut leaves it
        with contextlib.suppress(OSError):
            file.unlink()
        return None
    return key, choice


def _link(place: Path | None, key: str, choice: str) -> str | None:
    if place is not None and not _read(place, key):
        draft = place / f".draft-{secrets.token_hex(8)}"
        with contextlib.suppress(OSError):
            try:
                draft.write_text(json.dumps([key, choice]), "ascii")
                os.link(draft, _file(place, key))
            finally:
                draft.unlink()
    return _read(place, key)
