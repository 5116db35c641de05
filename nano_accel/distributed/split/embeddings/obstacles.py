"""Which tables were asked for, and which of them can't be sharded exactly."""

from __future__ import annotations

from typing import Any

from torch import nn, optim
from torch.optim import Optimizer

from nano_accel.config.validator import unknown
from nano_accel.distributed.split.embeddings.shards import fills_its_storage
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError
from nano_accel.system import torch_private

Embedding = nn.Embedding | nn.EmbeddingBag

# Each value's update depends on that value alone. A subclass's might not.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.SparseAdam, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)


def chosen(job: Job) -> dict[str, Embedding]:
    """The tables that the flag names, or that lie in a module that it names. One for a weight."""
    asked = job.config.shard_embeddings
    named = [pair for root in job.modules for pair in root.named_modules(remove_duplicate=False)]
    tables = [(path, module) for path, module in named if isinstance(module, Embedding)]
    if not isinstance(asked, bool):
        for name in asked:
            # Without an optimizer, the model may be one that `setup` has yet to bring.
            if job.optimizers and job.modules and not any(_is_in(p, name) for p, _ in tables):
                known = unknown("embedding table", name, [p for p, _ in tables] or ["none"])
                raise ConfigError(f"shard_embeddings: {known}")
        tables = [(p, module) for p, module in tables if any(_is_in(p, name) for name in asked)]
    found: dict[int, tuple[str, Embedding]] = {}
    for path, module in tables:
        name = path or type(module).__name__
        while name in dict(found.values()):
            name += "'"
        weight = _weight(module)
        found.setdefault(id(module if weight is None else weight), (name, module))
    return dict(found.values())


def in_job(job: Job, table: Embedding) -> str | None:
    weight = _weight(table)
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if not (weight.is_cpu and weight.is_floating_point() and weight.numel()):
        return "its weight is empty, or not floating-point numbers on the CPU"
    if not fills_its_storage(weight):
        return "its weight is a view, or in shared memory"
    if any(torch_private.tensor_hooks(weight)):
        return "a gradient hook on its weight needs the whole gradient"
    if hasattr(table, "weight_mask"):
        return "its sparsity mask is chosen from the whole weight"
    sparse = False
    for root in job.modules:
        for path, module in root.named_modules():
            if why := _in_module(path or type(module).__name__, module, weight):
                return why
            sparse |= isinstance(module, Embedding) and _weight(module) is weight and module.sparse
    for optimizer in job.optimizers:
        for group in optimizer.param_groups:
            steps_it = any(parameter is weight for parameter in group["params"])
            if steps_it and (why := in_optimizer(optimizer, group, sparse)):
                return why
    return None


def in_optimizer(optimizer: Optimizer, group: dict[str, Any], sparse: bool) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in _ELEMENTWISE or group.get("differentiable"):
        return f"{name} may need the whole tensor"
    if torch_private.has_own_step_hooks(optimizer):
        return f"a step hook on {name} may need the whole tensor"
    if sparse and type(optimizer) is optim.SGD and group["momentum"]:
        return "SGD keeps the momentum of a sparse gradient as one sparse tensor"
    return None


def _in_module(name: str, module: nn.Module, weight: nn.Parameter) -> str | None:
    if torch_private.is_compiled(module) and any(p is weight for p in module.parameters()):
        return "it is inside compiled or scripted code"
    for parameter in torch_private.own_parameters(module):
        if parameter is weight and isinstance(module, Embedding):
            if module.max_norm is not None:
                return "max_norm rewrites the rows that are looked up"
        elif parameter is weight or _overlaps(parameter, weight):
            return f"it is tied to {name}"
    return None


def _overlaps(parameter: nn.Parameter, weight: nn.Parameter) -> bool:
    if type(parameter) is not nn.Parameter or parameter.is_sparse:
        return False
    return parameter.untyped_storage().data_ptr() == weight.data_ptr()


def _weight(table: Embedding) -> Any:
    """None if it is computed, as under pruning or a parametrization."""
    return dict(table.named_parameters(recurse=False)).get("weight")


def _is_in(path: str, name: str) -> bool:
    return not name or f"{path}.".startswith(f"{name}.")
