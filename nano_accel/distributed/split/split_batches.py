"""Split mode, the default: every worker runs the whole loop, and only model calls are split."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nano_accel import report
from nano_accel.distributed.split import check, fingerprint, logits, replicas, same_batches, trial
from nano_accel.distributed.split.data_parallel import DataParallel
from nano_accel.distributed.split.gradient_sync import GradientSync
from nano_accel.distributed.split.plan import Plan
from nano_accel.distributed.split.rows import Rows
from nano_accel.distributed.split.sharded_call import ShardedCall, run_on_all_workers
from nano_accel.distributed.split.shared_outputs import SharedOutputs
from nano_accel.engine.job import Job
from nano_accel.errors import DivergenceError
from nano_accel.hooks import backward, loaders
from nano_accel.hooks.calls import Args, Kwargs, Proceed, may_run_again
from nano_accel.system import pytree, torch_private

_SAME_DATA = (
    "In the default mode every worker must hold the same batch. Seed the generator that makes "
    "it, or read it through a DataLoader; or use split_batches=False to give each its own."
)


class SplitBatches(DataParallel):
    mode = report.SPLIT

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.gradients = GradientSync(job)
        self._plans: dict[tuple[nn.Module, Any], Plan | str] = {}
        self._own_statistics: dict[int, Tensor] = {}
        self._names: dict[nn.Module, str] = {}
        self._inside_refused = False
        self._outputs = SharedOutputs(self.group)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        for root in self.job.modules:
            label = self._names.get(root, type(root).__name__)
            while root not in self._names and label in self._names.values():
                label += "'"
            for path, module in root.named_modules(prefix=label):
                self._names.setdefault(module, path)
        with contextlib.closing(self._outputs), super().attached():
            yield

    def finish(self) -> None:
        super().finish()
        if not self.job.modules:
            self.job.warn(
                "No model was found, so every worker did all the work. Pass the model as an "
                "argument, or give one that the function makes to `nano_accel.setup`."
            )

    def start_epoch(self, proceed: loaders.Proceed, loader: DataLoader[Any]) -> Iterator[Any]:
        calls = self.job.hooks.calls
        if self.group.alone or calls.inside or calls.is_in_backward:
            return proceed(loader)
        return same_batches.start_epoch(self.group, proceed, loader)

    def backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        logits.watch(request.inputs)
        rounds = self.group.transport.rounds
        result, leaves = self.gradients.run(proceed, request)
        # Without a collective, it has passed through no split call.
        if leaves is None or rounds == self.group.transport.rounds:
            return result
        losses = [t for t in (*request.roots, *request.seeds) if isinstance(t, Tensor)]
        if len(set(self.group.barrier("backward", fingerprint.of_tensors(losses)))) > 1:
            raise DivergenceError(f"The workers have computed different losses.\n{_SAME_DATA}")
        if not request.accumulates:
            own = [id(tensor) in self.job.sharded for tensor in request.inputs]
            common = [None if kept else grad for grad, kept in zip(result, own, strict=True)]
            averaged = zip(result, self.gradients.average(common, common), own, strict=True)
            return tuple(grad if kept else mean for grad, mean, kept in averaged)
        self.gradients.queue_average(self.gradients.matched(leaves, request))
        return result

    def call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self.group.alone or torch_private.has_other_modes():  # they must see the whole batch
            return proceed(module, args, kwargs)
        modules = torch_private.submodules(module)
        parameters = self.replicated(p for m in modules for p in torch_private.own_parameters(m))
        signature = _signature(modules, args, kwargs)
        obstacle = self._confirm_same_call(module, modules, parameters, (args, kwargs), signature)
        if self._own_statistics and not module.training:
            self.group.broadcast([*self._own_statistics.values()], "BatchNorm's statistics")
            self._own_statistics.clear()
        inputs = pytree.tensors((args, kwargs))
        plan = self._plans.get((module, signature))
        if self._is_too_small(module, inputs, plan) or any(map(nn.parameter.is_lazy, parameters)):
            calls = self._calls_of(module)
            calls.whole += 1
            calls.reason = calls.reason or _why_no_rows(inputs, (args, kwargs))
            return proceed(module, args, kwargs)
        if obstacle is not None:
            return self._run_replicated(proceed, module, args, kwargs, obstacle)

        if not isinstance(plan, str):
            due = self._is_check_due(module, signature)
            if plan and not due and check.batch_size(inputs, plan.dims) in plan.batches:
                output, reason = self._run_sharded(proceed, module, args, kwargs, plan, False)
                if reason is None:
                    return output
            replicas.compare(self.group, parameters)
            with self.gradients.pending_suspended():
                plan = check.Check(self.job, module, args, kwargs).run(plan)
        if not isinstance(plan, str):
            self._plans[module, signature] = plan
            output, reason = self._run_sharded(proceed, module, args, kwargs, plan, True)
            if reason is None:
                return output
            plan = reason
        # If this raises too, the fault was the input's, and the next call may well be split.
        output = self._run_replicated(proceed, module, args, kwargs, plan)
        self._plans[module, signature] = plan
        return output

    def _confirm_same_call(
        self, module: nn.Module, modules: Any, parameters: Any, arguments: Any, signature: Any
    ) -> str | None:
        """Confirms that all the workers make the same call. Gives any one's obstacle to a split."""
        name = self._name(module)
        summary = (
            (fingerprint.of_tree(arguments), zlib.crc32(repr(signature).encode())),
            replicas.rng_checksum(),
            replicas.version_sum(parameters),
            self._obstacle(module, modules),
        )
        inputs, states, writes, obstacles = zip(
            *self.group.barrier(f"calling {name}", summary), strict=True
        )
        if len({data for data, _ in inputs}) > 1:
            raise DivergenceError(f"The workers gave {name} different inputs.\n{_SAME_DATA}")
        if len(set(inputs)) > 1:
            raise DivergenceError(
                f"The workers called {name} in different modes.\n"
                "Call `train()`, `eval()` and `no_grad()` on every worker alike."
            )
        replicas.align_generators(self.group, states)
        if len(set(writes)) > 1:
            replicas.compare(self.group, parameters)
        return next(filter(None, obstacles), None)

    def _obstacle(self, module: nn.Module, modules: list[nn.Module]) -> str | None:
        if self.job.hooks.calls.is_compiled(module):
            return (
                "it holds compiled or scripted code, which can't be checked.\nPass it uncompiled."
            )
        if may_run_again():
            return "it is called under activation checkpointing.\nCheckpoint inside the model."
        if torch_private.has_global_module_hooks():
            return "a global module hook must see the whole batch.\nRemove the hook."
        for inner in modules:
            for hook in torch_private.module_hooks(inner):
                # Weight norm, spectral norm and pruning only look at the weights.
                if not type(hook).__module__.startswith("torch.nn.utils."):
                    return (
                        f"a hook on {self._name(inner)} must see the whole batch.\nRemove the hook."
                    )
        return None

    def _is_too_small(self, module: nn.Module, inputs: list[Tensor], plan: Any) -> bool:
        first = next(filter(check.can_hold_rows, inputs), None)
        if first is None:
            return True
        if isinstance(plan, Plan):
            return check.batch_size(inputs, plan.dims) < self.group.size
        plans = (p for (m, _), p in self._plans.items() if m is module and isinstance(p, Plan))
        dim = next((dim for known in plans for dim in known.dims if dim is not None), 0)
        return first.shape[min(dim, first.dim() - 1)] < self.group.size

    def _is_check_due(self, module: nn.Module, signature: Any) -> bool:
        """At calls 1, 2, 4, 8 and so on, counted across accelerated calls."""
        counts = self.job.notes_on(self.job.modules[0]).setdefault("calls", {})
        key = self._name(module), signature
        count = counts[key] = counts.get(key, 0) + 1
        return count & (count - 1) == 0

    def _run_sharded(
        self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs, plan: Plan, new: bool
    ) -> tuple[Any, str | None]:
        rows = Rows(self.group, check.batch_size(pytree.tensors((args, kwargs)), plan.dims))
        sharded = ShardedCall(self.job.hooks.calls, rows, plan)
        sharded.trusting, sharded.exact_random = new, self.job.config.exact_random
        if not self.job.config.sync_batchnorm:
            sharded.own_statistics = self._own_statistics
        undo = trial.undoing(plan)
        output, reason = run_on_all_workers(
            self.group, lambda: sharded.call(proceed, module, args, kwargs)
        )
        if reason is not None:
            undo.close()
            return None, reason
        calls = self._calls_of(module)
        calls.shared += 1
        calls.largest_batch = max(calls.largest_batch, rows.batch)
        calls.largest_share = max(calls.largest_share, *rows.counts)
        return sharded.gather(output, self._outputs), None

    def _run_replicated(
        self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs, reason: str
    ) -> Any:
        """Runs the module's own code on the whole batch. Its layers may still be split."""
        calls = self._calls_of(module)
        has_layers = any(next(child.parameters(), None) is not None for child in module.children())
        descends = has_layers and not (may_run_again() or isinstance(module, nn.TransformerEncoder))
        before, self._inside_refused = self._inside_refused, True
        try:
            if descends:
                output = torch_private.own_call(module)(*args, **kwargs)
            else:
                output = proceed(module, args, kwargs)
        finally:
            self._inside_refused = before
        calls.whole += 1
        if calls.reason is None:
            why, _, fix = reason.rpartition("\n")
            calls.reason = why
            if not before:
                rest = " Its layers are still split one by one." if descends else ""
                self.job.warn(
                    f"{self._name(module)} runs whole on every worker, because {why}{rest} "
                    f"The result is the same, but slower.\n{fix}"
                )
        return output

    def _name(self, module: nn.Module) -> str:
        return self._names.get(module, type(module).__name__)

    def _calls_of(self, module: nn.Module) -> report.ModelCalls:
        return self.job.report.models.setdefault(self._name(module), report.ModelCalls())


def _why_no_rows(inputs: list[Tensor], arguments: Any) -> str | None:
    if any(map(check.can_hold_rows, inputs)):
        return None
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in inputs):
        return "its input is a sparse or nested tensor, which can't be split by rows."
    holders = (leaf for leaf in pytree.leaves(arguments) if not isinstance(leaf, Tensor))
    if kinds := [type(x).__name__ for x in holders if pytree.tensors(x, objects=True)]:
        return f"its tensors are inside a {kinds[0]}, which can't be split by rows."
    return None


def _signature(modules: list[nn.Module], args: Args, kwargs: Kwargs) -> Any:
    """What decides how a call is split. Lengths are left out, since they may change every call."""
    leaves = pytree.leaves((args, kwargs))
    first = next((t for t in leaves if isinstance(t, Tensor) and check.can_hold_rows(t)), None)
    leading = () if first is None else first.shape[:2]

    def describe(tensor: Tensor) -> Any:
        if not check.can_hold_rows(tensor):
            return None
        matches = tuple(size == other for size in tensor.shape[:2] for other in leading)
        ones = tuple(size == 1 for size in tensor.shape)
        return tensor.dtype, tensor.requires_grad, tensor.is_contiguous(), matches, ones

    options = (*args, *kwargs.values())
    return (
        tuple(describe(leaf) for leaf in leaves if isinstance(leaf, Tensor)),
        tuple(v if v is None or type(v) is bool else type(v).__name__ for v in options),
        tuple(kwargs),
        bytes(module.training for module in modules),
        torch.is_grad_enabled(),
    )
