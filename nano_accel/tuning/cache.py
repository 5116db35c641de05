"""The choices made on this kind of machine, on disk.

Each is a symbolic link from the question to its answer. Making one is atomic and fails if it
exists, so workers agree on the first answer without a lock, and no crash can damage the cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import torch

from nano_accel import cpus

_FEATURES = ("avx2", "avx512f", "avx512_vbmi2", "avx512_bf16", "avx512_fp16", "amx_bf16", "sve")
_MACHINE, _IDENTITY = "machine", ".identity"
# Stands in where the folder can't be written.
_remembered: dict[str, str] = {}


@functools.cache
def machine() -> str:
    # Virtual machines with one CPU name may offer different instructions.
    described = f"{cpus.name()} {[*filter(cpus.has, _FEATURES)]} {torch.__version__}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def folder() -> Path | None:
    """None unless it is this user's alone: compiled code is loaded from it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    ours = Path(home, "nano_accel")
    try:
        for path in (ours, ours / machine()):
            path.mkdir(0o700, parents=True, exist_ok=True)
            status = path.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
    except OSError:
        return None
    return path


def look_up(question: str) -> str | None:
    return _read(folder(), question) or _remembered.get(question)


def publish(question: str, answer: str) -> str:
    """Gives the answer that holds: another process may have been first."""
    if _link(folder(), question, answer) is None:
        _remembered.setdefault(question, answer)
    return look_up(question) or answer


def identity() -> str | None:
    """Equal in processes that share the folder. None if it can't be written."""
    return _link(folder(), _IDENTITY, secrets.token_hex(8))


def choices() -> dict[str, str]:
    """Every choice made on this machine, for a checkpoint."""
    place, found = folder(), dict(_remembered)
    for name in os.listdir(place) if place else ():
        if not name.startswith(".") and (answer := _read(place, name)):
            found[name] = answer
    return {**found, _MACHINE: machine()}


def adopt(stored: Mapping[str, str]) -> None:
    """Puts a checkpoint's choices in force. Those from another kind of machine mean nothing."""
    if stored.get(_MACHINE) != machine():
        return
    place = folder()
    for question, answer in stored.items():
        if question == _MACHINE or os.sep in question or question.startswith("."):
            continue
        draft = f".{secrets.token_hex(8)}"
        if place and _read(place, question) != answer and _link(place, draft, answer):
            with contextlib.suppress(OSError):
                os.replace(place / draft, place / question)
        if _read(place, question) != answer:
            _remembered[question] = answer
    for each in listeners:
        each.clear()


# The answers that running calls keep at hand, which `adopt` outdates.
listeners: list[dict[str, str]] = []


def _read(place: Path | None, name: str) -> str | None:
    try:
        return os.readlink(place / name) if place else None
    except OSError:
        return None


def _link(place: Path | None, name: str, answer: str) -> str | None:
    if place is not None:
        with contextlib.suppress(OSError, ValueError):
            os.symlink(answer, place / name)
    return _read(place, name)
