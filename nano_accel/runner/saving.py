"""Saves and restores a training call's checkpoints, from the lock to the last save."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import nano_accel
from nano_accel import checkpoint
from nano_accel.runner import feed, resuming
from nano_accel.runner.call import Call
from nano_accel.runner.callbacks import Hooks
from nano_accel.runner.display import Display
from nano_accel.runner.feed import Position
from nano_accel.runner.folder import Folder, on_main
from nano_accel.runner.train_step import NonFiniteError, TrainStep
from nano_accel.system import random_state


class Saver:
    def __init__(
        self,
        call: Call,
        hooks: Hooks,
        train_step: TrainStep,
        display: Display,
        loaders: tuple[Any, Any],
    ) -> None:
        self._settings, self._progress, self._run = call.settings, call.progress, hooks.run
        self._hooks, self._train_step = hooks, train_step
        self._display, self._loaders = display, loaders
        path = call.settings.model_dir
        self._folder = None if path is None else Folder(path, call.progress.damaged)
        self.generators = checkpoint.RandomState(*loaders, hooks.run.model, train_step.step)
        # Whether anything has happened since the last checkpoint.
        self.is_behind = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the lock, and brings the objects to where the run stands."""
        folder, progress, run = self._folder, self._progress, self._run
        with contextlib.ExitStack() as stack:
            if folder is not None:
                on_main(lambda: stack.enter_context(folder.locked()))
            if not progress.has_begun:
                self._begin()
            run.global_step, run.epoch = progress.global_step, progress.position.epoch
            if (scaler := self._train_step.scaler) is not None and progress.scaler:
                scaler.load_state_dict(progress.scaler)
            # Some models hold an infinity on purpose, such as a forbidden transition's score.
            self._exempt = self._not_finite()
            if folder is not None:
                self._try_saving(folder)
                on_main(lambda: folder.write_settings(self._settings.to_yaml()))
                on_main(lambda: folder.set_aside(progress.global_step))
            try:
                yield
            finally:
                progress.scaler = None if scaler is None else scaler.state_dict()

    def _begin(self) -> None:
        progress = self._progress
        path, contents = resuming.restore(self._settings, self._folder, self._run, self.generators)
        progress.has_begun = progress.has_weights = True
        if path is None:
            return
        progress.global_step = contents.get("global_step") or 0
        progress.scaler, progress.origin = contents.get("scaler"), contents.get("origin")
        if contents.keys() >= {"generators", "hooks"}:  # the runner wrote it, not a user's own loop
            position = progress.position = Position(**contents["loader"])
            self._hooks.load_state_dict(contents["hooks"])
            for loader, was_read in zip(
                self._loaders, (position.epoch, position.evaluations), strict=True
            ):
                if was_read:
                    feed.warm_up(loader)
        self._display.say(f"Starting at step {progress.global_step} from {path}")

    def _try_saving(self, folder: Folder) -> None:
        """The user's own kinds of state may be refused, and the first save may be hours away."""
        trial = folder.path / "checkpoint_trial.tmp"
        checkpoint.save(trial, scheduler=self._run.scheduler, hooks=self._hooks)
        on_main(trial.unlink)

    def save(self) -> None:
        folder, progress, run = self._folder, self._progress, self._run
        if folder is None or not self.is_behind:
            return
        for names in nano_accel.all_gather(sorted(self._not_finite() - self._exempt)):
            if names:  # a finite loss can have a NaN gradient
                raise NonFiniteError(
                    f"{names[0]} is NaN or infinite after step {run.global_step}, so the run "
                    "stopped without saving it.\nLook for a function whose gradient is not "
                    "finite, such as sqrt at 0, or lower the learning rate."
                )
        self._display.flush()
        path = on_main(functools.partial(folder.place_for, run.global_step))
        checkpoint.save(
            path,
            model=run.model,
            optimizer=run.optimizer,
            scheduler=run.scheduler,
            scaler=self._train_step.scaler,
            global_step=run.global_step,
            loader=vars(progress.position),
            generators=self.generators,
            hooks=self._hooks,
            origin=progress.origin,
        )
        self.is_behind, run.checkpoint_path = False, path
        settings = self._settings
        on_main(lambda: folder.prune(settings.keep_checkpoints, settings.checkpoint_path))
        # The next run will not fire this hook again, so it must not move the generators.
        with random_state.kept():
            self._hooks.fire("on_checkpoint_saved")

    @torch.no_grad()
    def _not_finite(self) -> set[str]:
        if self._folder is None:
            return set()
        return {name for name, p in self._run.model.named_parameters() if not _is_finite(p)}


def _is_finite(tensor: Tensor) -> bool:
    # The sum is quick, and needs no memory. It can overflow, though.
    return nn.parameter.is_lazy(tensor) or bool(tensor.sum().isfinite() or tensor.isfinite().all())
