"""Shows a run as it goes: a progress bar or plain lines, and TensorBoard's event files."""

from __future__ import annotations

import contextlib
import datetime
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import nano_accel
from nano_accel import NanoAccelWarning

Style = Literal["bar", "lines", "log"]

_REDRAW_SECONDS = 0.1
_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
_FORMAT_WITHOUT_TOTAL = "{desc} {n_fmt}{postfix}"


def style(progress: bool) -> Style:
    """Asked in the caller, since a worker can't tell that its output goes to a notebook."""
    if not progress:
        return "log"
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return "bar" if in_notebook or getattr(sys.stdout, "isatty", bool)() else "lines"


class Display:
    """Only worker 0 shows anything."""

    def __init__(self, how: Style) -> None:
        self._style = how if nano_accel.is_main() else None
        self._bar: Any = None
        self._writer: Any = None
        self._total: int | None = None
        self._samples, self._steps, self._seconds = 0.0, 0, 0.0
        self._drawn_at = 0.0

    @contextlib.contextmanager
    def events(self, folder: Path | None, first_step: int | None) -> Iterator[None]:
        """TensorBoard forgets what a killed run logged from `first_step` on."""
        if folder is not None and self._style is not None:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                self.say('For TensorBoard\'s event files: pip install ".[tensorboard]" in a clone.')
            else:
                with self._optional():
                    self._writer = SummaryWriter(str(folder), purge_step=first_step)
        try:
            yield
        finally:
            if self._writer is not None:
                with self._optional():
                    self._writer.close()

    @contextlib.contextmanager
    def counting(self, unit: str, first: int, total: int | None) -> Iterator[None]:
        self._total = total
        if self._style != "bar":
            yield
            return
        from tqdm import TqdmWarning

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TqdmWarning)  # a notebook without widgets
            from tqdm.auto import tqdm as best_bar
        form = _FORMAT if total else _FORMAT_WITHOUT_TOTAL
        with best_bar(
            desc=unit, initial=first, total=total, bar_format=form, file=sys.stdout
        ) as self._bar:
            yield
        self._bar = None

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def step(self, loss: float, samples: float, seconds: float) -> None:
        self._samples += samples
        self._seconds += seconds
        self._steps += 1
        if self._bar is not None:
            if (now := time.monotonic()) - self._drawn_at > _REDRAW_SECONDS:
                self._drawn_at = now
                self._describe(loss)
            self._bar.update()

    def log(self, step: int, metrics: dict[str, float], others: dict[str, float]) -> None:
        """The speed is that of the steps since the last line."""
        if not self._steps:
            return
        speed, line = self._samples / self._seconds, f"step {step}"
        if self._bar is not None:
            self._describe(metrics["loss"])
        else:
            left = ""
            if self._total:
                line += f"/{self._total}"
                seconds = max(self._total - step, 0) * self._seconds / self._steps
                left = f", {datetime.timedelta(seconds=round(seconds))} left"
            self.say(f"{line}: {_listed(metrics)}, {speed:.0f} samples/s{left}")
        self._write("train", step, {**metrics, **others, "samples_per_second": speed})
        self._samples, self._steps, self._seconds = 0.0, 0, 0.0

    def evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self.say(f"evaluation at step {step}: {_listed(metrics)}")
        self._write("eval", step, metrics)

    def say(self, line: str) -> None:
        if self._style == "log":
            logging.getLogger("nano_accel.runner").info(line)
        elif self._bar is not None:
            self._bar.write(line, file=sys.stdout)
        elif self._style is not None:
            print(line, flush=True)

    def flush(self) -> None:
        if self._writer is not None:
            with self._optional():
                self._writer.flush()

    def _describe(self, loss: float) -> None:
        speed = self._samples / self._seconds
        self._bar.set_postfix_str(f"loss {loss:.4g}, {speed:.0f} samples/s", refresh=False)

    def _write(self, group: str, step: int, values: dict[str, float]) -> None:
        if self._writer is not None:
            with self._optional():
                for name, value in values.items():
                    self._writer.add_scalar(f"{group}/{name}", value, step)

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        """Curves are not worth a run."""
        try:
            yield
        except OSError as error:
            self._writer = None
            message = f"TensorBoard's event file can't be written, so it ends here: {error}"
            warnings.warn(message, NanoAccelWarning, stacklevel=3)


def _listed(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
