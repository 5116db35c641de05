"""Finds the outputs of a layer and of a model, for the neuron pattern."""

from __future__ import annotations

import contextlib
import copy
import io
import operator
import warnings

import torch
from torch import nn

from nano_accel.sparse.masked import ALGORITHM


def neuron_dim(module: nn.Module) -> int:
    """GPT-2's `Conv1D` is a Linear that is stored transposed."""
    return int(getattr(module, "transposed", False) is True or type(module).__name__ == "Conv1D")


def last_weights(model: nn.Module) -> set[int]:
    """The ids of the weights that make the model's outputs."""
    try:
        found = _traced(model)
    except Exception:  # `forward` depends on its data
        found = set()
    return found or set(_weights(model)[-1:])


def _weights(owner: object) -> list[int]:
    tensors = owner.parameters() if isinstance(owner, nn.Module) else [owner]
    return [id(t) for t in tensors if isinstance(t, nn.Parameter) and t.dim() > 1]


def _traced(model: nn.Module) -> set[int]:
    # Tracing runs `forward`, so it gets a copy that shares only the weights.
    shared = [*model.parameters(), *(vars(each).get(ALGORITHM) for each in model.modules())]
    clone = copy.deepcopy(model, {id(each): each for each in shared})
    with (
        torch.random.fork_rng(devices=[]),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        graph = torch.fx.Tracer().trace(clone)

    def weights(node: torch.fx.Node) -> list[int]:
        owns = node.op in ("call_module", "get_attr")
        return _weights(operator.attrgetter(str(node.target))(clone)) if owns else []

    found: set[int] = set()
    nodes = [node for node in graph.nodes if node.op == "output"]
    for node in nodes:
        direct = (weights(each) for each in node.all_input_nodes if each.op == "get_attr")
        if own := weights(node)[-1:] or [key for keys in direct for key in keys]:
            found.update(own)
        else:
            nodes += [each for each in node.all_input_nodes if each not in nodes]
    return found
