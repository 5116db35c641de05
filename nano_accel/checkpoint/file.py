"""Writes a checkpoint file atomically, and reads one only if it is intact and safe."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import secrets
import stat
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from nano_accel.errors import NanoAccelError

# Pickle protocol 2, then the magic number that began a file before PyTorch 1.6.
_OLD_FORMAT = b"\x80\x02\x8a\x0a"
# PyTorch's native code raises RuntimeError for both, so only the message tells them apart.
_NO_MEMORY = re.compile("allocate (memory|bytes)|not enough memory|bad_alloc|allocation failed")
_BAD_ARCHIVE = re.compile("PytorchStreamReader|inline_container|hasRecord")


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


@contextlib.contextmanager
def loading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns every way of running out of memory into one `MemoryError` that names the file."""
    try:
        yield
    except Exception as error:
        if not any(map(_is_out_of_memory, _chain(error))):
            raise
        raise MemoryError(
            f"Memory ran out while {path} was loaded. The file was not changed.\n"
            "Free some memory, raise its limit, or use fewer processes: each reads a whole copy."
        ) from error


def read(path: Path, data: bytes | None = None) -> dict[str, Any]:
    """`data` is the file's content, if another worker has read it.

    A fault of the machine is never a `CheckpointError`, since callers pass over such a file.
    """
    with path.open("rb") if data is None else io.BytesIO(data) as opened:
        file, is_verified = _Reader(opened), False
        try:
            is_verified = _verify(file)
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)  # type: ignore[arg-type]
        except Exception as error:
            if file.fault is not None:
                raise OSError(file.fault.errno, file.fault.strerror, str(path)) from error
            refusal = _refusal(path, error, is_verified)
            if refusal is None:
                error.add_note(f"This happened while {path} was loaded. No damage was found in it.")
                raise
            raise refusal from error
    if not isinstance(contents, dict):
        raise DamagedError(f"{path} is not a checkpoint: it holds a {type(contents).__name__}.")
    return contents


class _Reader(io.RawIOBase):
    """Remembers an I/O error, which zipfile and PyTorch both report as a bad archive."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.fault: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._watched(self._file.readinto, buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._watched(self._file.seek, offset, whence)

    def _watched(self, action: Callable[..., int], *args: Any) -> int:
        try:
            return action(*args)
        except OSError as error:
            if _is_machine_fault(error):
                self.fault = error
            raise


def _verify(file: _Reader) -> bool:
    """False if there are no checksums. torch.load ignores them, and would load a flipped bit."""
    if file.read(len(_OLD_FORMAT)) == _OLD_FORMAT:
        return False
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            # No checksum covers this bit, and for such an entry PyTorch gives unwritten memory.
            if entry.file_size and entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
                raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        has_checksums = any(entry.CRC for entry in archive.infolist())
        if has_checksums and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
    return has_checksums


def _refusal(path: Path, error: Exception, is_verified: bool) -> CheckpointError | None:
    """None unless the file is to blame for `error`."""
    message = str(error)
    if any(map(_is_machine_fault, _chain(error))):
        return None
    if "not in the zipfile format" in message:
        return CheckpointError(
            f"{path} is in PyTorch's old format, which this version won't read safely.\n"
            "If you trust it, load it with weights_only=False and torch.save it again."
        )
    if "weights_only" in message:
        return CheckpointError(
            f"{path} holds objects that torch.load(weights_only=True) refuses, since they "
            "could run code.\nSave state dicts, not whole objects."
        )
    # The checksums cover all but the archive's index, so any other error is not the file's.
    if is_verified and not _BAD_ARCHIVE.search(message):
        return None
    return DamagedError(f"{path} is damaged, or is not a checkpoint: {error}.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error` and its causes."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_native = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return is_native or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def _is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # that one is a seek to a corrupt offset
    return _is_out_of_memory(error) or isinstance(error, (ImportError, SystemError, RecursionError))
