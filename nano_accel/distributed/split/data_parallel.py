"""What `execute` needs from a data-parallel mode, where every rank runs the function."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from nano_accel.distributed.split import replicas
from nano_accel.engine.job import Job, record_failure
from nano_accel.hooks import calls, loaders
from nano_accel.hooks.chain import Order
from nano_accel.system import torch_private


class DataParallel(abc.ABC):
    mode: str

    def __init__(self, job: Job) -> None:
        assert job.group is not None
        self.job, self.group = job, job.group

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        hooks = self.job.hooks
        hooks.calls.models.add(Order.DATA_PARALLEL, self._call_if_common)
        hooks.loaders.add(Order.DATA_PARALLEL, self.start_epoch)
        yield

    def _call_if_common(
        self, proceed: calls.Proceed, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """Other workers may lack a model that the function has made, and run no such hook."""
        if self.job.hooks.calls.is_in_backward:
            return proceed(module, args, kwargs)
        if self.job.has(module):
            return self.call(proceed, module, args, kwargs)
        if any(map(self.job.has, module.modules())):
            return torch_private.own_call(module)(*args, **kwargs)
        return proceed(module, args, kwargs)

    def replicated(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Those that are not sharded."""
        return [parameter for parameter in parameters if id(parameter) not in self.job.sharded]

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Broadcasts worker 0's values of the parameters that the function has made."""
        if not self.group.alone:
            made = [p for p in self.replicated(parameters) if not nn.parameter.is_lazy(p)]
            self.group.broadcast(made, "setup()")

    def finish(self) -> None:
        parameters = self.replicated(self.job.parameters())
        own = replicas.version_sum(parameters), self.job.report.failed
        gathered = self.group.all_gather_object(own, "the end of the function")
        versions, failures = zip(*gathered, strict=True)
        for operator, error in (each for failed in failures for each in failed.items()):
            record_failure(self.job, operator, error)
        # Otherwise one worker has made a last change alone, such as loading the best weights.
        if len(set(versions)) == 1:
            replicas.compare(self.group, parameters)

    @abc.abstractmethod
    def call(self, proceed: calls.Proceed, module: nn.Module, args: Any, kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def start_epoch(self, proceed: loaders.Proceed, loader: DataLoader[Any]) -> Iterator[Any]: ...
