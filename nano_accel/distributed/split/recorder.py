"""Records a model call by the sharding rules, in any dtype. graph/recorder.py defers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nano_accel.distributed.split import decompositions
from nano_accel.distributed.split.decompositions import DECOMPOSITIONS
from nano_accel.distributed.split.operation import Mode
from nano_accel.distributed.split.rules import RULES
from nano_accel.distributed.split.rules.site import Site
from nano_accel.graph import recorder
from nano_accel.graph.recording import Owner
from nano_accel.graph.rules import SAME
from nano_accel.hooks.calls import Args, Kwargs, Proceed, can_replace
from nano_accel.system import torch_private


class Signatures(recorder.Signatures):
    """For that many workers."""

    rules, takes_any_backend = RULES, True

    def __init__(self, size: int) -> None:
        super().__init__(())
        self._size = size

    def context(self, tensors: list[Any]) -> Any:
        return Mode.now(), *[type(each) is nn.Parameter for each in tensors]

    def infer(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        mode = Mode.now()
        with torch.inference_mode(False), mode.entered(), torch_private.faking():
            try:
                site = Site(function, args, kwargs)
                axes = RULES[function](site, *site.args, **site.kwargs)
                if axes is None:
                    return None
                is_same = site.result is site.tensors[0] and not site.in_place
                return SAME if is_same else site.signatures(axes, self._size)
            except Exception:
                return None


signatures_for = functools.cache(Signatures)


class Recorder(recorder.Recorder):
    """`tables` has, for the id of each sharded table, what is told how many rows were picked."""

    is_on_every_rank = True

    def __init__(self, owner: Owner, size: int, tables: dict[int, Callable[[int], None]]) -> None:
        super().__init__(owner, signatures_for(size))
        self._tables = tables

    def function(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if function in DECOMPOSITIONS or (self._tables and function in _LOOKUPS):
            output = self._decomposed(proceed, function, args, kwargs) if can_replace() else None
            if output is not None:
                return output
        return super().function(proceed, function, args, kwargs)

    def _decomposed(self, proceed: Proceed, function: Any, args: Args, kwargs: Kwargs) -> Any:
        def run(function: Any, *args: Any, **kwargs: Any) -> Tensor:
            return self.function(proceed, function, args, kwargs)

        if function in DECOMPOSITIONS:
            return DECOMPOSITIONS[function](run, function, *args, **kwargs)
        told = self._tables.get(id(args[1]))
        picked = told and decompositions.picked_rows(run, function, *args, **kwargs)
        if not (told and picked):
            return None
        told(picked[1])
        return picked[0]


_LOOKUPS = F.embedding, F.embedding_bag
