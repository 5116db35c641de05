"""Split mode: records each model call, and has a team compute the recording by rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from nano_accel import report
from nano_accel.autotune.trial import IN_TURN, Trial
from nano_accel.distributed.split import partition, shared_stage
from nano_accel.distributed.split import team as teams
from nano_accel.distributed.split.partition import Plan
from nano_accel.distributed.split.recorder import Recorder
from nano_accel.distributed.split.stage import Stage, Step
from nano_accel.distributed.split.team import Team
from nano_accel.engine.job import Job, record_failure
from nano_accel.engine.trials import Trials
from nano_accel.graph import barriers, deferred
from nano_accel.graph.recording import Recording
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.system import native_library, pytree
from nano_accel.system.patching import patched

_TOO_SMALL = "it is too small to gain from more processes, so it runs on all the cores"
_NO_ROWS = "none of its operations has a sharding rule and a row for each process"
_SLOWER = "one process measured faster on its own steps"
_UNTRIED = "sharing is tried only once the run is long enough to pay for starting the workers"
_SECOND = "its backward is differentiated again, which one process does faster"
# A model that was too small is recorded again once its input has grown so much, or less.
_MOST_GROWTH = 8
# What a trial of sharing costs if it loses, and the share of the run so far that this may be.
_TRIAL_SECONDS, _TRIAL_STEPS, _TRIALS_SHARE = 4.0, 2, 0.05


class AgainstOneProcess(Trial):
    usual, rival = "one process", "shared"
    margins = MappingProxyType({2: None, 4: 1.05, 10: 1.0})
    # The first one starts the workers, and tunes for their rows.
    rivals_steps = 2, 3, 5, 7, 9
    # Each accelerated call also moves the weights into shared memory and back.
    handicap = 1.05
    delays = 64, 128, 256, 512, 1024, 2048

    def steps_to_wait(self) -> float:
        step = min(self.times[False])
        return (_TRIAL_SECONDS + _TRIAL_STEPS * step) / (_TRIALS_SHARE * step)


@dataclasses.dataclass
class _Habits:
    """What has been learned about a model, for the tuning pass to act on."""

    parameters: int
    has_second_derivative: bool = False
    keeps_weights: bool = True
    # By mode, the size of input up to which it is too small.
    too_small: dict[Any, float] = dataclasses.field(default_factory=dict)


class SplitCalls:
    def __init__(self, job: Job, team: Team) -> None:
        self.job, self.team, self.goes_everywhere = job, team, False
        self.tunes = "tuning" not in job.config.disable
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        setting = f", for {team.size} processes over {job.report.exchange}"
        self._trials = Trials(job, AgainstOneProcess, Order.SPLIT_IF_FASTER, setting)
        # Ranks must all take one path, and a sharded table is there to be shared.
        self._has_trials = self.tunes and job.group is None and not job.config.shard_embeddings

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        order = Order.SPLIT_IF_FASTER if self._has_trials else Order.SPLIT
        self.job.hooks.calls.models.add(order, self._call)
        self.job.hooks.backward.add(Order.SPLIT, self._backward)
        with barriers.Barriers() as self._barriers:
            yield

    def _backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        with patched(self, "goes_everywhere", not request.inputs):
            return proceed(request)

    def _call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        group, hooks = self.job.group, self.job.hooks
        if group is not None and (group.alone or hooks.calls.is_in_backward):
            return proceed(module, args, kwargs)
        if group is not None and not self.job.has(module):  # other ranks may lack it
            return proceed(module, args, kwargs)
        deferred.resolve((*args, *kwargs.values()))  # they may be another thread's
        counts = self._counts(module)
        inputs = pytree.operands(args, kwargs) or pytree.tensors((args, kwargs))
        call = _Call(self, module, self._names[module], inputs)
        if reason := call.known_obstacle():
            output, call.reason = proceed(module, args, kwargs), reason
        elif reason := self._obstacle(module):
            output, call.reason = proceed(module, args, kwargs), reason
            hooks.calls.worked = True  # the next call may be free of it
        elif self._has_trials:
            output = self._on_trial(call, proceed, module, args, kwargs)
        else:
            output = self._recorded(call, proceed, module, args, kwargs)
        call.count(counts)
        return output

    def _on_trial(
        self, call: _Call, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        trial, calls = self._trials.of(module, args, kwargs), self.job.hooks.calls

        def whole(*arguments: Any) -> Any:
            output = proceed(*arguments)
            call.reason = _UNTRIED if trial.choice == IN_TURN else _SLOWER
            calls.worked |= trial.choice == IN_TURN
            return output

        shared = functools.partial(self._recorded, call, proceed)
        return self._trials.call(trial, (whole, shared), module, args, kwargs)

    def _recorded(
        self, call: _Call, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        hooks, recorder = self.job.hooks, Recorder(call, self.team.size, self.job.tables)
        self._barriers.update()

        def settle(others: Any = hooks.settle) -> None:
            recorder.settle()
            others()

        try:
            with (
                barriers.guarded(settle),
                patched(hooks, "settle", settle),
                hooks.calls.functions.adding(Order.SPLIT, recorder.function),
            ):
                output = proceed(module, args, kwargs)
        except BaseException:
            call.has_raised = True
            raise
        finally:
            if recorder.recording is not None:
                recorder.recording.resolve()
        call.remember()
        hooks.calls.worked = True
        return output

    def _obstacle(self, module: nn.Module) -> str | None:
        if self.job.hooks.calls.is_compiled(module):
            return "it holds compiled or scripted code"
        if not can_replace():
            return "it is called under activation checkpointing, a mode or a transform"
        # IPEX's own layers get only computed tensors.
        if native_library.loaded() and not self.job.config.use_ipex and barriers.obstacle():
            return barriers.obstacle()
        return self.team.obstacle()

    def _counts(self, module: nn.Module) -> report.ModelCalls:
        for root in () if module in self._names else (*self.job.modules, module):
            label = self._names.get(root, type(root).__name__)
            while root not in self._names and label in self._names.values():
                label += "'"
            for path, layer in root.named_modules(prefix=label):
                self._names.setdefault(layer, path)
        return self.job.report.models.setdefault(self._names[module], report.ModelCalls())


class _Call:
    """One call of a model. It computes the call's recordings."""

    def __init__(
        self, split: SplitCalls, module: nn.Module, name: str, inputs: list[Tensor]
    ) -> None:
        self.team, self.has_raised, self._name = split.team, False, name
        is_dense = all(x.layout is torch.strided and not x.is_nested for x in inputs)
        self.reason = _NO_ROWS if is_dense else "its input is a sparse or nested tensor"
        self._split, self._job = split, split.job
        notes = split.job.notes_on(module)
        if _Habits not in notes:
            weights = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
            notes[_Habits] = _Habits(sum(map(Tensor.numel, weights)))
        self._habits: _Habits = notes[_Habits]
        first = next((x for x in inputs if not x.is_nested and x.dim()), None)
        self._size = 0 if first is None else first.numel()
        self._batch = 0 if first is None else first.shape[0]
        self._values = sum(map(Tensor.numel, inputs))
        self._mode = module.training, torch.is_grad_enabled(), split.team.size
        # The most that a recording was worth, and the work and the batch of the largest stage.
        self._worth, self._largest = 0.0, (0, 0)

    @property
    def goes_everywhere(self) -> bool:
        return self._split.goes_everywhere

    @property
    def keeps_weights(self) -> bool:
        return self._habits.keeps_weights

    @keeps_weights.setter
    def keeps_weights(self, value: bool) -> None:
        self._habits.keeps_weights = value

    def known_obstacle(self) -> str | None:
        habits = self._habits
        if not (self._split.tunes and self._size):
            return None
        if habits.has_second_derivative:
            return _SECOND
        is_small = habits.parameters and not teams.can_be_worth(habits.parameters, self._values)
        return _TOO_SMALL if is_small or self._size < habits.too_small.get(self._mode, 0) else None

    def remember(self) -> None:
        if 0 < self._worth < 1:
            self._habits.too_small[self._mode] = self._size * min(1 / self._worth, _MOST_GROWTH)

    def count(self, counts: report.ModelCalls) -> None:
        if batch := self._largest[1]:
            counts.shared, counts.reason = counts.shared + 1, None
            counts.largest_batch = max(counts.largest_batch, batch)
            counts.largest_share = -(-counts.largest_batch // self.team.size)
        else:
            counts.whole += 1
            if self.reason == _SLOWER or not counts.shared:
                counts.reason = self.reason

    def failed(self, cause: str) -> None:
        record_failure(self._job, "whole batch", cause)

    def on_second_derivative(self) -> None:
        self._habits.has_second_derivative = True

    def compute(self, recording: Recording, is_last: bool) -> None:
        """After an interrupt it goes on where it was."""
        visible = recording.visible()
        if recording.progress is None:
            settings = self.team.size, self._batch, self._job.config.sync_batchnorm, self._name
            plan = partition.plan(tuple(recording.entries), tuple(visible), *settings)
            recording.progress = recording.inputs_as_recorded(), self._parts(plan, [*visible])
        values, parts = recording.progress
        while parts:
            parts[0](values)
            parts.pop(0)
        for number, placeholder in visible.items():
            if recording.has(placeholder):
                deferred.fill(placeholder, values.pop(number))

    def _parts(self, plan: Plan, visible: list[int]) -> list[Any]:
        worth = max(teams.worth(plan, self.team), 1e-9) if self._split.tunes else 1
        self._worth = max(self._worth, worth)
        if worth < 1:
            self.reason = _TOO_SMALL
            return [functools.partial(self._run_whole, plan.steps, visible)]
        parts = zip(plan.parts, plan.ends, strict=True)
        return [functools.partial(self._run, part, ends) for part, ends in parts]

    def _run(self, part: Stage | Step, ends: list[int], values: dict[int, Tensor]) -> None:
        if isinstance(part, Step):
            _take(part, values)
        else:
            inputs = [values[port.value] for port in part.inputs]
            if self.has_raised:  # no worker is started, and no rank waited for, on the way out
                with part.mode.entered():
                    outputs, is_shared = part.run_whole(inputs, self.team.size), False
            else:
                outputs, is_shared = shared_stage.run(part, inputs, self)
            values.update(zip((port.value for port in part.outputs), outputs, strict=True))
            self.reason = self.team.obstacle() or "a worker was lost"
            if is_shared and (sharding := part.steps[-1].sharding):
                work = sum(step.operation.macs + 1 for step in part.steps)
                self._largest = max(self._largest, (work, sharding.outputs[0].batch))
        for value in ends:
            del values[value]

    def _run_whole(self, steps: list[Step], visible: list[int], values: dict[int, Tensor]) -> None:
        """As one process would run the call."""

        def run(*_: Tensor) -> list[Tensor]:
            last = {value: step for step in steps for value in step.operands}
            own = dict(values)
            for step in steps:
                _take(step, own)
                for value in {*step.operands}.difference(visible):
                    if last[value] is step:
                        del own[value]
            return [own[value] for value in visible]

        found = self.team.share.call(run, [*values.values()], self._name)
        values.update(zip(visible, found, strict=True))


def _take(step: Step, values: dict[int, Tensor]) -> None:
    with step.operation.mode.entered():
        outputs = step.run([values[each] for each in step.operands], None)
    values.update(zip(step.outputs, outputs, strict=True))
