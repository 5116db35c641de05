"""Forwards worker 0's printing, logging and warnings to the caller, live and in order."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nano_accel.distributed.ddp.transfer import pickling, progress
from nano_accel.distributed.ddp.transfer.channel import Channel
from nano_accel.system import object_graph

_STREAMS = {"stdout": 1, "stderr": 2}
# As a module's `__warningregistry__` does, these keep a warning from being shown in every call.
_shown: dict[str, dict[Any, Any]] = {}


class Text(NamedTuple):
    stream: str
    text: str


class Action(NamedTuple):
    """A pickled function and its arguments, for the caller to run."""

    pickled: bytes


class Setup(NamedTuple):
    """How the caller's streams, loggers and warnings are set."""

    # For each stream: its encoding, what it does on an error, and whether it is a terminal.
    streams: dict[str, tuple[str, str, bool]]
    # For each logger: its level, propagation, whether it is disabled, whether it has handlers.
    loggers: dict[str, tuple[int, bool, bool, bool]]
    disabled_level: int
    filters: tuple[Any, ...]

    @classmethod
    def here(cls) -> Setup:
        loggers = {
            name: (each.level, each.propagate, each.disabled, bool(each.handlers))
            for name, each in _loggers().items()
        }
        streams = {name: _describe(getattr(sys, name)) for name in _STREAMS}
        return cls(streams, loggers, logging.root.manager.disable, tuple(warnings.filters))


def _describe(stream: Any) -> tuple[str, str, bool]:
    encoding, errors = getattr(stream, "encoding", None), getattr(stream, "errors", None)
    return encoding or "utf-8", errors or "backslashreplace", getattr(stream, "isatty", bool)()


def _loggers() -> dict[str, logging.Logger]:
    known = {"root": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in known.items() if isinstance(each, logging.Logger)}


def show(message: Text | Action, table: pickling.Table) -> None:
    """In the caller: does what worker 0 would have done there."""
    if isinstance(message, Action):
        function, *arguments = pickling.Unpickler(message.pickled, None, table).load()
        function(*arguments)
    elif (stream := getattr(sys, message.stream)) is not None:
        if message.text:
            stream.write(message.text)
        else:
            stream.flush()


def _log(name: str, fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    if logging.getLogger(record.name).filter(record):
        for handler in logging.getLogger(name).handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


def _warn(message: Warning, filename: str, line: int, module: str) -> None:
    try:
        registry = _shown.setdefault(filename, {})
        warnings.warn_explicit(message, type(message), filename, line, module, registry)
    except type(message):  # an error by the caller's filters, but the function's own let it pass
        warnings.showwarning(message, type(message), filename, line)


def _call_method(owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    getattr(owner, name)(*args, **kwargs)


class Relay:
    """A worker's output. It is dropped between calls, and always in workers other than 0."""

    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel, self._rank, self._pid = channel, rank, os.getpid()
        self._numbers: Callable[[], dict[int, int]] | None = None
        self._streams = {name: _Stream(self, name) for name in _STREAMS}
        self._silence()
        progress.use_text_bars()
        progress.Proxy.forward = lambda *call: self.act(_call_method, *call)
        if rank != 0:
            logging.Logger.callHandlers = lambda *_: None  # type: ignore[method-assign]

    @property
    def forked(self) -> bool:
        """True in a loader's process, which has no channel and writes to its descriptors."""
        return os.getpid() != self._pid

    def send(self, message: Text) -> None:
        if self._numbers is not None and self.forked:
            os.write(_STREAMS[message.stream], message.text.encode(errors="replace"))
        elif self._numbers is not None:
            self._channel.send(message)

    def act(self, *action: Any) -> None:
        if self._numbers is not None and not self.forked:
            self._channel.send(Action(pickling.dumps(action, self._numbers())))

    @contextlib.contextmanager
    def live(
        self, setup: Setup, descriptors: list[int], numbers: Callable[[], dict[int, int]]
    ) -> Iterator[None]:
        for name, (encoding, errors, terminal) in setup.streams.items():
            self._streams[name].reconfigure(encoding=encoding, errors=errors)
            self._streams[name].terminal = terminal
        with warnings.catch_warnings(), self._logging(setup):
            warnings.resetwarnings()
            warnings.filters.extend(setup.filters)  # type: ignore[attr-defined]
            warnings.showwarning = self._show_warning  # type: ignore[assignment]
            try:
                if self._rank == 0:
                    self._numbers = numbers
                    for descriptor, own in zip(descriptors, _STREAMS.values(), strict=True):
                        os.dup2(descriptor, own)
                yield
            finally:
                self._numbers = None
                self._silence()

    def _silence(self) -> None:
        null = os.open(os.devnull, os.O_WRONLY)
        for name, descriptor in _STREAMS.items():
            with contextlib.suppress(OSError, ValueError):
                getattr(sys, f"__{name}__").flush()
            os.dup2(null, descriptor)
            setattr(sys, name, self._streams[name])
        os.close(null)

    @contextlib.contextmanager
    def _logging(self, setup: Setup) -> Iterator[None]:
        loggers = [logging.getLogger(name) for name in setup.loggers]
        for logger, state in zip(loggers, setup.loggers.values(), strict=True):
            logger.level, logger.propagate, logger.disabled, has_handlers = state
            logger.handlers = [_Handler(self, logger.name)] if has_handlers else []
        logging.disable(setup.disabled_level)  # this also drops the cached levels
        try:
            yield
        finally:
            for logger in loggers:
                while logger.handlers:
                    logger.handlers.pop().close()

    def _show_warning(self, message: Any, category: Any, filename: str, line: int, *_: Any) -> None:
        if self.forked:
            sys.stderr.write(warnings.formatwarning(message, category, filename, line))
            return
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_filename != filename:
            frame = frame.f_back
        module = frame.f_globals.get("__name__", filename) if frame else filename
        try:
            self.act(_warn, message, filename, line, module)
        except Exception:
            self.act(_warn, UserWarning(str(message)), filename, line, module)


class _Sink(io.RawIOBase):
    def __init__(self, relay: Relay, stream: str) -> None:
        self._relay, self._stream, self.name = relay, stream, f"<{stream}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STREAMS[self._stream]

    def write(self, data: Any) -> int:
        self._relay.send(Text(self._stream, bytes(data).decode(errors="replace")))
        return len(data)


class _Stream(io.TextIOWrapper):
    terminal = False

    def __init__(self, relay: Relay, stream: str) -> None:
        super().__init__(_Sink(relay, stream), "utf-8", write_through=True)
        self._relay, self._stream = relay, stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if text:
            self._relay.send(Text(self._stream, str(text)))
        return len(text)

    def flush(self) -> None:
        self._relay.send(Text(self._stream, ""))

    def isatty(self) -> bool:
        return self.terminal

    def close(self) -> None:
        """Stays open, for the next call."""


class _Handler(logging.Handler):
    """Stands for all the handlers of one of the caller's loggers."""

    def __init__(self, relay: Relay, logger: str) -> None:
        super().__init__()
        self._relay, self._logger = relay, logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            text = logging.Formatter().format(record)  # sets `message` and `exc_text`
            if self._relay.forked:
                print(text, file=sys.stderr)
                return
            record.msg, record.args, record.exc_info = record.message, None, None
            fields = vars(record)
            try:
                self._relay.act(_log, self._logger, fields)
            except Exception:
                plain = {
                    n: v if type(v) in object_graph.ATOMS else repr(v) for n, v in fields.items()
                }
                self._relay.act(_log, self._logger, plain)
        except Exception:
            self.handleError(record)
