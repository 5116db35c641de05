"""Lets a sparse model load a state dict that has no masks, such as pretrained weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nano_accel.sparse.masking import Masking


class DenseLoading:
    """A hook on every module above a mask, since any of them may be the one that is loaded."""

    def __init__(self, algorithm: Masking, model: nn.Module) -> None:
        self._algorithm = algorithm
        owners = {id(module) for masked in algorithm._all() for module, _ in masked.places}
        self._handles: list[RemovableHandle] = [
            module.register_load_state_dict_pre_hook(self)
            for module in model.modules()
            if not owners.isdisjoint(map(id, module.modules()))
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.no_grad()
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        by_id = {id(masked.parameter): masked for masked in self._algorithm._all()}
        bare = {
            prefix + name: by_id[id(parameter)]
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if id(parameter) in by_id
            and f"{prefix}{name}_mask" not in state
            and isinstance(state.get(prefix + name), Tensor)
            and state[prefix + name].shape == parameter.shape
        }
        for key, masked in bare.items():
            masked.parameter.copy_(state[key])
        for member in self._algorithm._members():
            if (
                member._settings.init_method != "random"
                or member._settings.distribution == "global"
            ):
                member._draw([m for m in member.masked() if m.step == 0 and m in bare.values()])
        for key, masked in bare.items():
            state[f"{key}_mask"] = masked.mask.clone()
            state[key] = torch.where(masked.mask.to(state[key].device), state[key], 0)
