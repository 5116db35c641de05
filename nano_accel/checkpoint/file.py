"""Writes a file so that it is whole or absent, and reads one only if it is whole and safe."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from nano_accel.errors import NanoAccelError

# Pickle protocol 2, then the magic number that began a file before PyTorch 1.6.
_OLD_FORMAT = b"\x80\x02\x8a\x0a"


class CheckpointError(NanoAccelError):
    """A checkpoint can't be written or read, or does not fit the objects."""


class DamagedError(CheckpointError):
    """The file is cut short or corrupt, or is no checkpoint at all."""


def write(path: Path, contents: dict[str, Any]) -> None:
    target = Path(os.path.realpath(path))  # through a link, as torch.save would
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    had_checksums = torch.serialization.get_crc32_options()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        torch.serialization.set_crc32_options(True)
        with draft.open("xb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except (OSError, RuntimeError) as error:
        # PyTorch's writer hides a failed write behind an error of its own.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        raise CheckpointError(
            f"Can't write {path}: {getattr(cause, 'strerror', None) or error}.\n"
            "Earlier checkpoints are whole. Make room, or choose another folder."
        ) from error
    finally:
        torch.serialization.set_crc32_options(had_checksums)
        with contextlib.suppress(OSError):
            draft.unlink()
    _flush_names(target.parent)


def _flush_names(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: Path, data: bytes | None = None) -> dict[str, Any]:
    """`data` is the file's content, if another worker has read it."""
    with path.open("rb") if data is None else io.BytesIO(data) as file:
        try:
            _verify(file)
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            if "not in the zipfile format" in str(error):
                raise CheckpointError(
                    f"{path} is in PyTorch's old format, which this version won't read safely.\n"
                    "If you trust it, load it with weights_only=False and torch.save it again."
                ) from error
            if "weights_only" in str(error):
                raise CheckpointError(
                    f"{path} holds objects that torch.load(weights_only=True) refuses, since they "
                    "could run code.\nSave state dicts, not whole objects."
                ) from error
            raise DamagedError(f"{path} is damaged, or is not a checkpoint: {error}.") from error
    if not isinstance(contents, dict):
        raise DamagedError(f"{path} is not a checkpoint: it holds a {type(contents).__name__}.")
    return contents


def _verify(file: BinaryIO) -> None:
    """torch.load ignores the checksums, and so would load a flipped bit."""
    if file.read(len(_OLD_FORMAT)) == _OLD_FORMAT:
        return
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
