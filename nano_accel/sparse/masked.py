"""One sparsified parameter: its mask, its gradient, and its optimizer state."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor, nn, optim

from nano_accel.errors import ConfigError
from nano_accel.sparse import optimizer_state, zeroing
from nano_accel.sparse.patterns import Pattern
from nano_accel.system import torch_private

# The attribute of a model that holds its algorithm, so that copies and pickles have it too.
ALGORITHM = "_sparsity_algorithm"

# A write to a mask's `.data` shows in no version, so its density is also counted this often.
_STEPS_PER_COUNT = 100

Place = tuple[nn.Module, str]


@dataclasses.dataclass
class _Scratch:
    """What is never copied, saved or sent to another process."""

    # On the mask and the state, as the last step left them.
    seal: optimizer_state.Seal | None = None
    dense: Tensor | None = None
    # The gradient that was masked last, and its version then.
    gradient: weakref.ref[Tensor] | None = None
    version: int = 0
    # Whether autograd is making the gradient anew, perhaps in memory that has other uses too.
    is_new: bool = False
    # The memory of a gradient that this backward pass has computed only where the mask keeps it,
    # and the mask's id and version then.
    sparse: tuple[weakref.ref[torch.UntypedStorage], int, int] | None = None
    density: float = 1.0
    # When that was counted: the mask's id, its version, and the period of steps.
    counted: tuple[int, int, int] | None = None
    # Whether this step's optimizer has left every pruned value 0.
    is_zeroed: bool = False


_scratch: weakref.WeakKeyDictionary[Masked, _Scratch] = weakref.WeakKeyDictionary()


class Masked:
    """An algorithm's `update` reads `name`, `parameter`, `target` and `step`, and sets `mask`."""

    def __init__(self, name: str, places: list[Place], pattern: Pattern, glob: str = "*") -> None:
        self.name, self.pattern, self.glob = name, pattern, glob
        self.places = places  # several, for tied weights
        self.bias: Masked | None = None  # pruned with its neuron
        self.step, self.target = 0, 0.0
        self.keeps_dense = False

    def __getstate__(self) -> tuple[dict[str, Any], Tensor]:
        return vars(self), self.parameter

    def __setstate__(self, state: tuple[dict[str, Any], Tensor]) -> None:
        """A parameter's copy has no hooks. Its module may not be whole yet."""
        vars(self).update(state[0])
        self.hook(state[1])

    @property
    def parameter(self) -> Tensor:
        return getattr(*self.places[0])

    @property
    def mask(self) -> Tensor:
        module, name = self.places[0]
        return getattr(module, f"{name}_mask")

    @mask.setter
    def mask(self, new: Tensor) -> None:
        new = self.checked(new)
        for module, name in self.places:  # `Module.to` may have parted them
            getattr(module, f"{name}_mask").copy_(new)
        if self.bias is not None:
            self.bias.mask = self.pattern.table(new)[0]

    @property
    def actual(self) -> float:
        return 1 - int(self.mask.count_nonzero()) / self.mask.numel()

    @property
    def density(self) -> float:
        """The kept fraction, for choosing kernels. It costs little, but may lag behind the mask."""
        scratch, mask = self._scratch, self.mask
        now = id(mask), torch_private.version(mask), self.step // _STEPS_PER_COUNT
        if scratch.counted != now:
            scratch.density, scratch.counted = 1 - self.actual, now
        return scratch.density

    @property
    def dense_gradient(self) -> Tensor | None:
        """The unmasked gradient of this step, if the algorithm has `needs_dense_gradient`."""
        return self._scratch.dense

    @property
    def _scratch(self) -> _Scratch:
        return _scratch.get(self) or _scratch.setdefault(self, _Scratch())

    def checked(self, mask: Any) -> Tensor:
        if not isinstance(mask, Tensor) or mask.shape != self.parameter.shape:
            got = f"has shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else "is no tensor"
            raise ConfigError(
                f"The new mask of {self.name} {got}.\n"
                f"Give a bool tensor of shape {tuple(self.parameter.shape)}, true where kept."
            )
        return mask.detach().to(self.parameter.device, torch.bool)

    def magnitudes(self) -> Tensor:
        """The pattern's table of them, in which what is pruned ranks below a kept 0."""
        table = self.pattern.table
        return torch.where(table(self.mask), table(self.parameter.detach().abs()), -1)

    def has_mask(self) -> bool:
        return any(hasattr(module, f"{name}_mask") for module, name in self.places)

    def add_mask(self) -> None:
        """All true, unless the model brings one."""
        found = (getattr(module, f"{name}_mask", None) for module, name in self.places)
        mask = next((each for each in found if each is not None), None)
        if mask is None:
            mask = torch.ones_like(self.parameter, dtype=torch.bool)
        for module, name in self.places:
            module.register_buffer(f"{name}_mask", mask)

    def remove_mask(self) -> None:
        for module, name in self.places:
            delattr(module, f"{name}_mask")

    def zero(self, optimizer: optim.Optimizer | None = None) -> None:
        """Zeroes the pruned weights, and their state."""
        zeroing.zero(self.parameter, self.mask)
        if optimizer is not None:
            self._zero_state(optimizer)

    def before_backward(self) -> None:
        """After `zero_grad`, the dense gradient starts anew too."""
        scratch, gradient = self._scratch, self._raw_gradient()
        scratch.is_new, scratch.sparse = gradient is None, None
        if scratch.dense is not None and (gradient is None or not gradient.to_dense().any()):
            scratch.dense = None

    def note_masked(self, gradient: Tensor) -> None:
        """If this new tensor becomes `grad` unchanged, `after_backward` need not pass over it."""
        self._scratch.sparse = self._mark(gradient)

    def after_backward(self) -> None:
        if self.keeps_dense and (gradient := self.parameter.grad) is not None:
            scratch, dense = self._scratch, gradient.detach().to_dense()
            earlier = 0 if scratch.dense is None else torch.where(self.mask, 0, scratch.dense)
            scratch.dense = dense + earlier
        self._mask_gradient()

    def before_step(self, optimizer: optim.Optimizer) -> None:
        """For state that was changed since the last step, and gradients since `backward`."""
        scratch, gradient = self._scratch, self._raw_gradient()
        if scratch.seal and not scratch.seal.is_unbroken(self._mask_and_state(optimizer)):
            scratch.seal = None
        if gradient is None or scratch.gradient is None or scratch.gradient() is not gradient:
            scratch.dense = None
            self.after_backward()
        elif self.keeps_dense and scratch.dense is None:
            self.after_backward()
        elif scratch.version != torch_private.version(gradient):
            self._mask_gradient()

    def after_step(self, optimizer: optim.Optimizer) -> None:
        """Most optimizers leave every zero in place, and then their state is not even read.

        What no version shows, such as a write to a gradient's `.data`, shows in the weights.
        """
        scratch, tensors = self._scratch, self._mask_and_state(optimizer)
        sealed = scratch.seal is not None and scratch.seal.is_on(tensors)
        trusted = sealed and type(optimizer) in optimizer_state.KEEP_ZEROS
        is_zeroed, scratch.is_zeroed = scratch.is_zeroed, False
        if not is_zeroed and (zeroing.zero(self.parameter, self.mask) or not trusted):
            self._zero_state(optimizer)
        scratch.seal = optimizer_state.Seal(tensors)

    def note_zeroed(self) -> None:
        """Spares `after_step` its pass over the weights."""
        self._scratch.is_zeroed = True

    def forget_dense(self) -> None:
        self._scratch.dense = None

    def hook(self, parameter: Tensor) -> None:
        """Masks the gradient during `backward`, where nothing else does."""
        unhook(parameter)
        if parameter.requires_grad and parameter.is_leaf:
            parameter.register_hook(_Hook(self, "before_backward"))
            parameter.register_post_accumulate_grad_hook(_Hook(self, "after_backward"))

    def _raw_gradient(self) -> Tensor | None:
        """Reading `.grad` would set off an all-reduce that `no_sync` has deferred."""
        return super(Tensor, self.parameter).grad

    def _mask_gradient(self) -> None:
        scratch, gradient = self._scratch, self._raw_gradient()
        is_new, scratch.is_new = scratch.is_new, False
        sparse, scratch.sparse = scratch.sparse, None
        if gradient is None:
            return
        if gradient.is_sparse:
            gradient = self.parameter.grad = gradient.coalesce()
            gradient.values().masked_fill_(~self.mask[tuple(gradient.indices())], 0)
        elif gradient.requires_grad:
            with torch.enable_grad():
                gradient = self.parameter.grad = torch.where(self.mask, gradient, 0)
        elif not sparse or torch_private.version(gradient) or sparse != self._mark(gradient):
            if is_new and torch_private.other_views(gradient):
                gradient.data = gradient.clone()
            zeroing.zero(gradient, self.mask)
        scratch.gradient, scratch.version = weakref.ref(gradient), torch_private.version(gradient)

    def _mark(self, gradient: Tensor) -> tuple[weakref.ref[torch.UntypedStorage], int, int]:
        mask = self.mask
        return weakref.ref(gradient.untyped_storage()), id(mask), torch_private.version(mask)

    def _zero_state(self, optimizer: optim.Optimizer) -> None:
        for tensor in optimizer_state.maskable(optimizer, self.parameter):
            zeroing.zero(tensor, self.mask)

    def _mask_and_state(self, optimizer: optim.Optimizer) -> list[Tensor]:
        state = optimizer.state.get(self.parameter, {}).values()
        return [self.mask, *(value for value in state if isinstance(value, Tensor))]


class _Hook:
    """Holds its owner weakly: the collector can't see a cycle through a tensor's hooks."""

    def __init__(self, owner: Masked, method: str) -> None:
        self._owner, self._method = weakref.ref(owner), method

    def __call__(self, tensor: Tensor) -> None:
        if (owner := self._owner()) is not None:
            getattr(owner, self._method)()


def unhook(parameter: Tensor) -> None:
    for table in torch_private.tensor_hooks(parameter):
        for key in [key for key, hook in table.items() if isinstance(hook, _Hook)]:
            del table[key]
