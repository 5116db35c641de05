"""The training loop, which every worker runs.

A step is followed by the end of its epoch, then an evaluation, then a checkpoint, each if it is
due. So a run that resumes from a checkpoint has nothing to catch up on.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

import nano_accel
from nano_accel import ConfigError, sparse
from nano_accel.runner import evaluating, feed
from nano_accel.runner.batches import Outcome
from nano_accel.runner.call import Call
from nano_accel.runner.callbacks import Hooks
from nano_accel.runner.display import Display
from nano_accel.runner.feed import END, Feed
from nano_accel.runner.saving import Saver
from nano_accel.runner.train_step import Step, TrainStep
from nano_accel.system import random_state


class Training:
    def __init__(self, call: Call, hooks: Hooks, step: Step, loader: Any, eval_loader: Any) -> None:
        self._call, self._hooks, self._step = call, hooks, step
        self._settings, self._progress, self._run = call.settings, call.progress, hooks.run
        self._loader, self._eval_loader = loader, eval_loader
        self._own_batches = call.own_batches and nano_accel.world_size() > 1
        self._display = Display(call.style)
        self._train_step = TrainStep(call.settings, step, hooks, self._own_batches)
        self._saver = Saver(call, hooks, self._train_step, self._display, (loader, eval_loader))
        self._is_in_epoch = False

    def run(self) -> None:
        with self._call.signals.held(), self._saver.opened():
            settings, run = self._settings, self._run
            self._position = self._progress.position
            self._last_step = settings.max_steps or math.inf
            if settings.num_steps is not None:
                self._last_step = run.global_step + settings.num_steps
            self._feed = Feed(self._loader, self._position, self._own_batches)
            with (
                self._display.events(settings.model_dir, run.global_step + 1),
                self._display.counting("step", run.global_step, self._expected_end()),
            ):
                run.model.train()
                # An uninterrupted run does not fire it here, so it must not move the generators.
                with random_state.kept() if run.global_step else contextlib.nullcontext():
                    self._hooks.fire("on_train_start")
                self._train()
                self._finish()
                self._hooks.fire("on_train_end")

    def _train(self) -> None:
        self._sync_stop()
        self._evaluate_if_due()
        if self._is_done():
            return
        self._feed.resume(self._call.goes_on_reading)
        while not self._is_done():
            started = time.perf_counter()
            if not self._is_in_epoch:
                self._start_epoch()
            if (batch := self._feed.next()) is not END:
                self._take_step(batch, started)
            elif self._position.steps:
                self._end_epoch()
            else:
                self._saver.save()
                raise self._exhausted_error()
            self._sync_stop()
            self._evaluate_if_due()
            every = self._settings.checkpoint_steps
            if every is not None and self._run.global_step % every == 0 and batch is not END:
                self._saver.save()
                self._sync_stop()

    def _is_done(self) -> bool:
        if self._run.stopping or self._call.signal is not None:
            return True
        epochs = self._settings.num_epochs or math.inf
        return self._run.global_step >= self._last_step or self._position.epoch >= epochs

    def _start_epoch(self) -> None:
        self._is_in_epoch, self._run.epoch = True, self._position.epoch
        if not self._position.steps:
            self._hooks.fire("on_train_epoch_start")
        self._feed.start_epoch()

    def _take_step(self, batch: Any, started: float) -> None:
        settings, run = self._settings, self._run
        assert run.optimizer is not None
        rate = float(run.optimizer.param_groups[0].get("lr") or 0)
        outcome = self._train_step.take(batch, self._feed)
        run.global_step = self._progress.global_step = run.global_step + 1
        self._feed.record_step()
        self._saver.is_behind = True
        self._record(outcome, rate, time.perf_counter() - started)
        run.metrics = dict(outcome.metrics)
        self._hooks.fire("on_train_batch_end")
        if settings.eval_frequency and run.global_step % settings.eval_frequency == 0:
            self._position.evaluation_due = self._eval_loader is not None
        is_over = self._feed.is_over(self._train_step.was_uneven)
        if is_over or self._position.steps >= (settings.steps_per_epoch or math.inf):
            self._end_epoch()

    def _end_epoch(self) -> None:
        self._feed.end_epoch()
        self._is_in_epoch, self._saver.is_behind = False, True
        self._hooks.fire("on_train_epoch_end")
        if self._settings.eval_frequency is None:
            self._position.evaluation_due = self._eval_loader is not None

    def _sync_stop(self) -> bool:
        """All the workers stop at one step, whichever was asked. Says if a signal has come."""
        call, run = self._call, self._run
        for stopping, number in nano_accel.all_gather((run.stopping, call.signals.pending())):
            run.stopping |= stopping
            if number is not None and not call.signal:
                call.signal = number
        return call.signal is not None

    def _record(self, outcome: Outcome, rate: float, seconds: float) -> None:
        history, step = self._call.history, self._run.global_step
        history.steps.append(step)
        history.losses.append(outcome.metrics["loss"])
        history.learning_rates.append(rate)
        history.metrics.append(outcome.metrics)
        self._display.step(outcome.metrics["loss"], outcome.samples, seconds)
        if step % self._settings.log_steps == 0:
            self._log()

    def _log(self) -> None:
        history = self._call.history
        others = {"learning_rate": history.learning_rates[-1]}
        if self._train_step.scaler is not None:
            others["loss_scale"] = self._train_step.scaler.scale
        if algorithm := sparse.attached(self._run.model):
            others["sparsity"] = algorithm.summary().actual
        self._display.log(history.steps[-1], history.metrics[-1], others)

    def _evaluate_if_due(self) -> None:
        position, scheduler = self._position, self._run.scheduler
        if not position.evaluation_due or self._eval_loader is None:
            return
        before = self._saver.generators.state_dict()
        if (metrics := self._evaluate()) is None:  # it stays due, for the next run
            self._saver.generators.load_state_dict(before)
            return
        position.evaluation_due, position.evaluations = False, position.evaluations + 1
        self._saver.is_behind = True
        if isinstance(scheduler, ReduceLROnPlateau):
            if "loss" not in metrics:
                raise ConfigError('ReduceLROnPlateau needs a "loss" from step in evaluation too.')
            scheduler.step(metrics["loss"])
        self._sync_stop()

    def _evaluate(self) -> dict[str, float] | None:
        if self._call.signal is not None:
            return None
        if self._call.history.steps and self._is_done():
            self._log()  # the last step's line belongs before its evaluation's
        limit, step = self._settings.eval_steps, self._run.global_step
        metrics = evaluating.evaluate(
            self._step, self._eval_loader, self._hooks, limit, self._own_batches, self._sync_stop
        )
        if metrics is not None:
            self._call.history.evaluations[step] = metrics
            self._display.evaluation(step, metrics)
        return metrics

    def _finish(self) -> None:
        history = self._call.history
        if history.steps:
            self._log()
        elif not self._run.stopping and self._call.signal is None:
            self._display.say(
                f"Nothing is left to train: the run is at step {self._run.global_step}."
            )
        self._saver.save()
        if self._eval_loader is not None and self._run.global_step not in history.evaluations:
            # A longer run would not evaluate here, and going on must equal that run.
            with random_state.kept(self._eval_loader):
                self._evaluate()

    def _expected_end(self) -> int | None:
        settings, position = self._settings, self._position
        if settings.num_epochs is None:
            return int(self._last_step)
        batches = feed.length(self._loader)
        if batches is None:
            each = settings.steps_per_epoch or 0
        else:
            each = math.ceil(batches / settings.grad_accum_steps)
            each = min(each, settings.steps_per_epoch or each)
        left = (settings.num_epochs - position.epoch) * each - position.steps
        return self._run.global_step + max(left, 0)

    def _exhausted_error(self) -> ConfigError:
        if not self._position.batches and not self._call.history.steps:
            return feed.empty("training")
        what = (
            "is an iterator, which" if isinstance(self._loader, Iterator) else "can't restart, and"
        )
        return ConfigError(
            f"The training loader {what} is used up after step {self._run.global_step}.\n"
            "Give one that can be read again, such as a DataLoader or a list, or train less long."
        )
