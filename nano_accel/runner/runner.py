"""`Runner`: checks what it is given, and makes one accelerated call for each of its own."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import nano_accel
from nano_accel import ConfigError, Report, WorkerError
from nano_accel.config import reader
from nano_accel.config.validator import Setting
from nano_accel.runner import display, evaluating, feed, options, resuming, signals
from nano_accel.runner.call import Call, Progress
from nano_accel.runner.callbacks import Hooks, Run
from nano_accel.runner.folder import Folder, on_main
from nano_accel.runner.history import History
from nano_accel.runner.train_step import Step
from nano_accel.runner.training import Training


class Runner:
    """Trains and evaluates a model. It takes the keys in docs/runner.md, and `accelerate`'s flags.

    >>> def step(model, batch):
    ...     x, y = batch
    ...     return F.cross_entropy(model(x), y)
    >>> runner = Runner(model, optimizer, step, model_dir="runs/a", max_steps=10_000)
    >>> history = runner.train(loader)

    `history` and `report` are those of the last call, even if it raised.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        step: Step,
        scheduler: Any = None,
        **keys: Any,
    ) -> None:
        _check_objects(model, optimizer, step, scheduler)
        self.model, self.optimizer, self.scheduler, self._step = model, optimizer, scheduler, step
        self._settings = options.parse(Setting({}, "Runner"), keys)
        self._progress = Progress()
        self._iterator: Iterator[Any] | None = None
        self.history, self.report = History(), Report()

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any],
        model: nn.Module,
        optimizer: Optimizer | None,
        step: Step,
        scheduler: Any = None,
        **overrides: Any,
    ) -> Self:
        """Takes the keys from a YAML or JSON file, or from a dict. Keywords override them.

        >>> Runner.from_config("run.yaml", model, optimizer, step, hooks=[StopEarly()])
        """
        is_path = isinstance(config, (str, os.PathLike))
        source = reader.read(config) if is_path else Setting(config, "config")  # type: ignore[arg-type]
        runner = cls(model, optimizer, step, scheduler)
        runner._settings = options.parse(source, overrides)
        return runner

    @property
    def global_step(self) -> int:
        """The steps taken so far, those before the checkpoint included."""
        return self._progress.global_step

    def train(self, loader: Iterable[Any]) -> History:
        """Trains up to the limit: `history = runner.train(loader)`."""
        return self._train(loader, None)

    def train_and_eval(self, train_loader: Iterable[Any], eval_loader: Iterable[Any]) -> History:
        """Trains, and evaluates after each epoch or `eval_frequency` steps, and at the end."""
        self._check_for_evaluation(eval_loader)
        feed.check_stream(eval_loader, "evaluation")
        return self._train(train_loader, eval_loader)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The mean over the samples of each value that `step` gives: `{"loss": ...}`."""
        self._check_for_evaluation(loader)
        return self._accelerated(_evaluate, self._call(loader), loader)

    def _train(self, loader: Any, eval_loader: Any) -> History:
        self._check_for_training(loader, eval_loader)
        call = self._call(loader, eval_loader)
        call.goes_on_reading = loader is self._iterator
        self._iterator = loader if isinstance(loader, Iterator) else None
        self.history = call.history
        with call.signals.held():
            self._accelerated(_train, call, self.optimizer, self.scheduler, loader, eval_loader)
        if number := call.signals.received or call.signal:
            signals.deliver(number)
        return self.history

    def _call(self, *loaders: Any) -> Call:
        given = self._settings
        how, held = display.style(given.progress), signals.Signals(given.model_dir)
        return Call(given, self._progress, how, held, given.uses_whole_batches(*loaders))

    def _accelerated(self, function: Any, call: Call, *objects: Any) -> Any:
        accelerated = self._settings.accelerated(function)
        try:
            # As arguments, where `accelerate` looks for models and loaders.
            return accelerated(call, self.model, self._step, self._settings.hooks, *objects)
        except WorkerError:
            self._progress.has_begun = False  # the objects may be from the middle of a step
            raise
        finally:
            self.report = accelerated.report

    def _check_for_evaluation(self, loader: Any) -> None:
        feed.check(loader, "evaluation", None if self._settings.eval_steps else "eval_steps")

    def _check_for_training(self, loader: Any, eval_loader: Any) -> None:
        given = self._settings
        if self.optimizer is None:
            raise ConfigError("This runner has no optimizer, so it can only evaluate.")
        if not any(getattr(given, name) for name in options.LENGTHS):
            raise ConfigError(
                "There is no step limit, so training would never end.\n"
                f"Give exactly one of {', '.join(options.LENGTHS)}."
            )
        is_capped = given.num_epochs is None or given.steps_per_epoch
        feed.check(loader, "training", None if is_capped else "steps_per_epoch")
        if isinstance(self.scheduler, ReduceLROnPlateau) and eval_loader is None:
            raise ConfigError("ReduceLROnPlateau follows the evaluation loss.\nUse train_and_eval.")
        searches = isinstance(self.optimizer, torch.optim.LBFGS)
        if searches and (given.grad_accum_steps > 1 or given.loss_scaling_factor):
            raise ConfigError(
                "LBFGS computes a batch's loss several times a step.\n"
                "Leave out grad_accum_steps and loss_scaling_factor."
            )


def _check_objects(model: Any, optimizer: Any, step: Any, scheduler: Any) -> None:
    is_scheduler = all(hasattr(scheduler, name) for name in ("step", "state_dict"))
    for name, value, fits in (
        ("model", model, isinstance(model, nn.Module)),
        ("optimizer", optimizer, optimizer is None or isinstance(optimizer, Optimizer)),
        ("step function", step, callable(step)),
        ("scheduler", scheduler, scheduler is None or is_scheduler),
    ):
        if not fits:
            raise ConfigError(
                f"Runner got a {type(value).__name__} where the {name} belongs.\n"
                "Call it as Runner(model, optimizer, step, scheduler=None, **settings)."
            )
    if optimizer is None:
        return
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if trained.isdisjoint(map(id, model.parameters())):
        raise ConfigError(
            "The optimizer has none of the model's parameters.\nBuild it from model.parameters()."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigError("The scheduler belongs to another optimizer.\nBuild it from this one.")


def _train(
    call: Call,
    model: nn.Module,
    step: Step,
    hooks: Any,
    optimizer: Any,
    scheduler: Any,
    *loaders: Any,
) -> None:
    Training(call, Hooks(hooks, Run(model, optimizer, scheduler)), step, *loaders).run()


def _evaluate(call: Call, model: nn.Module, step: Step, hooks: Any, loader: Any) -> Any:
    given, progress = call.settings, call.progress
    run, shown = Run(model, None, None), display.Display(call.style)
    folder = given.model_dir
    if not progress.has_weights:
        where = None if folder is None else Folder(folder, progress.damaged)
        path, contents = resuming.restore(given, where, run, None)
        progress.has_weights, progress.global_step = True, contents.get("global_step") or 0
        if path is not None:
            shown.say(f"Evaluating {path}")
        elif folder is not None and given.autoload_last_checkpoint:
            shown.say(f"There is no checkpoint in {folder}, so the model is evaluated as it is.")
    run.global_step, run.epoch = progress.global_step, progress.position.epoch
    own_batches = call.own_batches and nano_accel.world_size() > 1
    total = min(filter(None, (feed.length(loader), given.eval_steps)))

    def on_batch() -> bool:
        shown.advance()
        return False

    if folder is not None and not on_main(functools.partial(os.access, folder, os.W_OK)):
        folder = None  # a finished run may well be read-only
    with shown.events(folder, None):
        with shown.counting("batch", 0, total):
            metrics = evaluating.evaluate(
                step, loader, Hooks(hooks, run), given.eval_steps, own_batches, on_batch
            )
        assert metrics is not None
        shown.evaluation(run.global_step, metrics)
    return metrics
