"""Decides, for each call of a module, between its compiled form and its own code.

A module that runs its own code hands the same choice on to its children. Compiled code is one
opaque function, so where several ranks run the call a graph is used only once the same call,
uncompiled, has been seen to need nothing from the others. compile_stages.py has shared calls.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function

from nano_accel.backends.torch_compile import compile_graphs
from nano_accel.backends.torch_compile.compile_graphs import Graph, Unfit
from nano_accel.engine.job import Job
from nano_accel.errors import ConfigError
from nano_accel.hooks import backward
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.hooks.chain import Order
from nano_accel.system import pytree, torch_private

# A module, and whether it is training.
Use = tuple[nn.Module, bool]

_NAMES_SHOWN = 4


class Blocks:
    def __init__(self, job: Job) -> None:
        self._job, self._calls = job, job.hooks.calls
        self._names: dict[nn.Module, str] = {}
        for model in job.modules:
            self.name(model)
        self._model: nn.Module | None = None
        self._use: Use | None = None
        self._only_watching = self._warned = self._stopped = False
        self._refused: set[Use] = set()
        # None stands for the module itself, so that no time goes into compiling a hopeless one.
        self._seen_alone: set[tuple[Use, Graph | None]] = set()
        self._architectures: dict[nn.Module, str] = {}
        self._compiled: dict[nn.Module, None] = {}
        self._reasons: dict[nn.Module, str] = {}

    def name(self, model: nn.Module) -> None:
        for path, module in model.named_modules(prefix=type(model).__name__):
            self._names.setdefault(module, path)

    def __str__(self) -> str:
        by_reason = collections.defaultdict(list)
        for module, reason in self._reasons.items():
            by_reason[reason].append(module)
        left = (f"not {self._listed(modules)}: {why}" for why, modules in by_reason.items())
        return "; ".join([f"compiled {self._listed([*self._compiled]) or 'nothing'}", *left])

    def model_call(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if Order.SPLIT in self._calls.functions or self._job.is_a_share:
            return proceed(module, args, kwargs)
        if any(t.requires_grad for t in pytree.tensors((args, kwargs))) and torch.is_grad_enabled():
            self._reasons[module] = "its input has a gradient, which may be differentiated again"
            return proceed(module, args, kwargs)
        self._model = module
        try:
            return proceed(module, args, kwargs)
        finally:
            self._model = None

    def layer_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        use = module, module.training
        watched, graph = self._is_candidate(use), None
        known = self._job.world_size == 1 or (use, None) in self._seen_alone
        failure = None
        if watched and known:
            try:
                return self._compiled_call(use, args, kwargs)
            except Unfit as unfit:
                graph = unfit.graph
            except Exception as error:
                failure = error
                # The compiler's own fault, which every block would meet.
                self._stopped |= hasattr(error, "inner_exception")
        watched = watched and failure is None and use not in self._refused
        before, outer = self._rounds() if watched else None, self._only_watching
        self._only_watching = outer or (watched and graph is not None)
        try:
            output = torch_private.own_call(module)(*args, **kwargs)
        finally:
            self._only_watching = outer
        if failure is not None:  # had the module's own code raised too, it was the input's fault
            self._fail(use, failure)
        elif before is not None and self._rounds() != before:
            self._refuse(use, "the workers exchange values inside it")
        elif before is not None:
            self._seen_alone.add((use, graph))
        return output

    def admits(self, graph: Graph, inputs: Args) -> bool:
        assert self._use is not None
        if self._job.config.exact_random and not graph.draws_alike(inputs):
            self._refuse(self._use, "compiled, it would draw other random numbers")
            return False
        return self._job.world_size == 1 or (self._use, graph) in self._seen_alone

    def backward(self, proceed: backward.Proceed, request: backward.Request) -> Any:
        if request.create_graph and self._compiled and _passes_compiled_code(request):
            raise ConfigError(
                "create_graph=True can't pass through compiled code, which has no second "
                "derivative.\nLeave `compile` out."
            )
        return proceed(request)

    def _is_candidate(self, use: Use) -> bool:
        module = use[0]
        if self._model is None or self._stopped or self._only_watching or use in self._refused:
            return False
        modules = torch_private.submodules(module)
        if (len(modules) == 1 and module is not self._model) or not can_replace():
            return False  # one layer has nothing to fuse
        parameters = [p for inner in modules for p in torch_private.own_parameters(inner)]
        if any(map(nn.parameter.is_lazy, parameters)):
            return False
        # Dynamo would not notice a hook that is added later.
        if torch_private.has_global_module_hooks() or any(map(torch_private.module_hooks, modules)):
            self._reasons[module] = "it has hooks"
        elif any(id(parameter) in self._job.sharded for parameter in parameters):
            self._reasons[module] = "it has a sharded table"
        else:
            return True
        return False

    def _compiled_call(self, use: Use, args: Args, kwargs: Kwargs) -> Any:
        module, self._use = use[0], use
        if module not in self._architectures:
            self._architectures[module] = repr(module)
        run = compile_graphs.compiled(self._architectures[module], self._job.config.exact_random)
        if self._calls.functions:
            output = handle_torch_function(compiled_block, (), (run, module), *args, **kwargs)
        else:
            output = run(module, args, kwargs)
        self._compiled[module] = None
        return output

    def _rounds(self) -> int:
        assert self._job.group is not None
        return self._job.group.transport.rounds

    def _refuse(self, use: Use, reason: str) -> None:
        self._refused.add(use)
        self._reasons[use[0]] = reason

    def _fail(self, use: Use, error: Exception) -> None:
        cause = getattr(error, "inner_exception", error)
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.200}"
        self._refuse(use, reason)
        if not self._warned:
            self._warned = True
            self._job.warn(
                f"torch.compile failed on {self._listed([use[0]])} ({reason}), so its own code "
                "runs. The result is the same.\nThe report says what was compiled."
            )

    def _listed(self, modules: list[nn.Module]) -> str:
        names = [self._names.get(module, type(module).__name__) for module in modules]
        rest = len(names) - _NAMES_SHOWN
        return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def compiled_block(block: tuple[Any, nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    """What the other passes see: one function, with nothing intercepted inside."""
    run, module = block
    return run(module, args, kwargs)


def _passes_compiled_code(request: backward.Request) -> bool:
    return any(node.name() == torch_private.COMPILED_NODE for node in request.nodes())
