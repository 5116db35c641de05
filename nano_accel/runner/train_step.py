"""One optimizer step: accumulation, loss scaling, clipping and the scheduler."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

import nano_accel
from nano_accel import ConfigError, NanoAccelError
from nano_accel.optim.scaler import LossScaler, gradients_are_finite
from nano_accel.runner import batches
from nano_accel.runner.batches import Outcome
from nano_accel.runner.callbacks import Hooks
from nano_accel.runner.feed import END, Feed
from nano_accel.runner.options import Settings

Step = Callable[[Any, Any], Any]


class NonFiniteError(NanoAccelError, FloatingPointError):
    """The loss, the gradients or the weights are NaN or infinite."""


class TrainStep:
    def __init__(self, settings: Settings, step: Step, hooks: Hooks, own_batches: bool) -> None:
        assert hooks.run.optimizer is not None
        self._settings, self.step, self._hooks = settings, step, hooks
        self._run, self._optimizer = hooks.run, hooks.run.optimizer
        self._own_batches = own_batches
        # With whole batches, whether some workers had no batch left in the last round.
        self.was_uneven = False
        self.scaler = None
        if (factor := settings.loss_scaling_factor) is not None:
            self.scaler = LossScaler({}, None if isinstance(factor, str) else factor)

    def take(self, batch: Any, feed: Feed) -> Outcome:
        """Steps on `batch` and the rest of its group. The last batch's end hook is not fired."""
        self._run.batch = batch
        self._hooks.fire("on_train_batch_start")
        if isinstance(self._optimizer, torch.optim.LBFGS):
            outcomes = self._search(batch, feed.samples)
        else:
            self._optimizer.zero_grad()
            if self._settings.grad_accum_steps == 1:
                loss, _, outcomes = self._forward(batch, feed.samples)
                self._backward(loss)
            else:
                outcomes = self._accumulate(batch, feed)
            self._apply()
        scheduler = self._run.scheduler
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            with self._skips_allowed():
                scheduler.step()
        if len(outcomes) == 1:
            return outcomes[0]
        metrics = {"loss": 0.0} | batches.means(outcomes)
        return Outcome(sum(each.samples for each in outcomes), metrics)

    def _forward(self, batch: Any, samples: int) -> tuple[Tensor, Outcome, list[Outcome]]:
        """The loss, this worker's outcome, and those of all the batches in this round."""
        loss, own = batches.outcome(self.step(self._run.model, batch), samples)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ConfigError(
                "step gave no loss that has a gradient.\nReturn the loss as a tensor, alone or "
                'under "loss", without item() or detach().'
            )
        outcomes = [own]
        if self._own_batches:
            outcomes = nano_accel.all_gather(own)
            self.was_uneven = len(outcomes) < nano_accel.world_size()
        for each in outcomes:
            if not math.isfinite(each.metrics["loss"]):
                raise self._stopped(
                    f"The loss is {each.metrics['loss']}",
                    "Check that step's data, lower the learning rate, or set max_gradient_norm.",
                )
        return loss, own, outcomes

    def _backward(self, loss: Tensor) -> None:
        (loss if self.scaler is None else loss * self.scaler.scale).backward()

    def _accumulate(self, batch: Any, feed: Feed) -> list[Outcome]:
        """The group's size is guessed from its first batch, and put right at its end.

        Reading the group ahead would move the loader's RNG calls in front of the model's.
        """
        group: list[Outcome] = []
        limit, guess = self._settings.grad_accum_steps, 0.0
        for number in range(1, limit + 1):
            loss, own, outcomes = self._forward(batch, feed.samples)
            group += outcomes
            guess = guess or limit * (sum(each.samples for each in outcomes) or 1)
            with nano_accel.no_sync():
                self._backward(loss * (own.samples * len(outcomes) / guess))
            if number == limit or (batch := feed.next()) is END:
                break
            self._run.metrics = dict(own.metrics)
            self._hooks.fire("on_train_batch_end")
            self._run.batch = batch
            self._hooks.fire("on_train_batch_start")
        total = sum(each.samples for each in group)
        # The first read sets off the group's one all-reduce.
        gradients = [(p, p.grad) for p in self._parameters() if p.grad is not None]
        if total and total != guess:
            for parameter, gradient in gradients:
                if type(gradient) is Tensor:  # not in place: two may share memory
                    parameter.grad = gradient * (guess / total)
                else:  # a sharded table's, which a copy would all-gather
                    gradient.mul_(guess / total)
        return group

    def _search(self, batch: Any, samples: int) -> list[Outcome]:
        """LBFGS computes the loss as often as it likes. The first is the step's."""
        seen: list[list[Outcome]] = []

        def closure() -> float:
            self._optimizer.zero_grad()
            loss, _, outcomes = self._forward(batch, samples)
            loss.backward()
            self._clip()
            seen.append(outcomes)
            return sum(each.metrics["loss"] for each in outcomes) / len(outcomes)

        self._optimizer.step(closure)
        return seen[0]

    def _apply(self) -> None:
        scaler = self.scaler
        if scaler is None:
            self._clip()
            self._optimizer.step()
            return
        scaler.unscale_gradients(self._parameters())
        if gradients_are_finite(self._parameters()):
            self._clip()
            self._optimizer.step()
            scaler.count_good_step()
        elif scaler.is_dynamic:
            scaler.back_off()
        else:
            raise self._stopped(
                "The gradients overflow", "Lower loss_scaling_factor, or set it to 'dynamic'."
            )

    def _clip(self) -> None:
        if (norm := self._settings.max_gradient_norm) is not None:
            torch.nn.utils.clip_grad_norm_(map(_clippable, self._parameters()), norm)
        elif (value := self._settings.max_gradient_value) is not None:
            torch.nn.utils.clip_grad_value_(map(_clippable, self._parameters()), value)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    @contextlib.contextmanager
    def _skips_allowed(self) -> Iterator[None]:
        """If the very first step overflows, the scheduler thinks that it is called too early."""
        if self.scaler is None or self._run.global_step:
            yield
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            yield

    def _stopped(self, cause: str, fix: str) -> NonFiniteError:
        return NonFiniteError(
            f"{cause} at step {self._run.global_step + 1}, so the run stopped before the "
            f"optimizer applied it.\n{fix}"
        )


def _clippable(parameter: Tensor) -> Tensor:
    """PyTorch can't clip a sparse gradient, so it gets a tensor whose gradient is the values."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        return parameter
    parameter.grad = parameter.grad.coalesce()
    stand_in = torch.empty_like(values := parameter.grad.values())
    stand_in.grad = values
    return stand_in
