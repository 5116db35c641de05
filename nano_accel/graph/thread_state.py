"""A value may be needed under anything: `no_grad`, autocast, a mode, or in another thread."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from nano_accel.system import torch_private
from nano_accel.system.backend_flags import BackendFlags


class ThreadState:
    """What decides how this thread's operators run, as it is now."""

    def __init__(self) -> None:
        self.is_training, self._infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._keys, self.flags = torch_private.dispatch_keys(), BackendFlags.now()

    def has_same_autograd(self) -> bool:
        is_training, infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return is_training == self.is_training and infers == self._infers

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """With no mode and no hook for saved tensors, since nothing is deferred under those."""
        with contextlib.ExitStack() as stack:
            if not self.has_same_autograd():
                stack.enter_context(torch.inference_mode(self._infers))
                stack.enter_context(torch.set_grad_enabled(self.is_training))
            if self.flags != BackendFlags.now():
                stack.enter_context(self.flags.entered())
            stack.enter_context(torch_private.with_dispatch_keys(self._keys))
            stack.enter_context(torch_private.unobserved())
            if torch_private.saved_tensors_are_hooked():
                stack.enter_context(torch_private.without_saved_tensor_hooks())
            yield
