"""Turns the ATen operators that a torch function or a backward pass runs into nodes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nano_accel.capture.trace import Untraceable
from nano_accel.ir import lowerings
from nano_accel.ir.nodes import Aten, Buffer, Node, View
from nano_accel.ops.program import Sizes, dense_strides
from nano_accel.runtime import memory
from nano_accel.system import torch_private

# On larger tensors, PyTorch's overhead is a small part of a step, and a plan's memory is not.
MOST_VALUES = 1 << 18
_MOST_BYTES = 48 << 20

_UNINITIALISED = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"
# Besides the pointwise ones, PyTorch may run these in a plan. The shapes of their results follow
# from those of their arguments, and their gradients read no value to choose an operator.
_STATIC = """
    _safe_softmax addmm amax amin arange baddbmm bernoulli binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits bmm constant_pad_nd cumsum dot
    elu elu_backward embedding embedding_dense_backward flip gather glu glu_backward hardtanh
    hardtanh_backward huber_loss huber_loss_backward index index_add index_put index_select
    _index_put_impl linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logsumexp max min
    mish mish_backward mv native_batch_norm native_batch_norm_backward native_layer_norm
    native_layer_norm_backward nll_loss_backward nll_loss_forward normal rand_like randn_like repeat
    roll scatter scatter_add softplus softplus_backward std tril triu uniform var
"""
_ALLOWED = {*_STATIC.split(), *lowerings.EXPRESSIONS, *lowerings.CONSTANTS, *lowerings.OTHERS}


class Operators(torch_private.DispatchMode):
    """It keeps every tensor that it has seen, so that no storage takes another's place."""

    def __init__(self, buffers: list[Buffer]) -> None:
        super().__init__()
        self.buffers = buffers
        # Since `take`: the nodes, and the buffers that operators have made, taken, and written to.
        self.nodes: list[Node] = []
        self.created: list[int] = []
        self.read: set[int] = set()
        self.updated: set[int] = set()
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._bytes = 0

    def take(self) -> list[Node]:
        nodes, self.nodes, self.created, self.read, self.updated = self.nodes, [], [], set(), set()
        return nodes

    def add(self, tensor: Tensor, **fields: Any) -> int:
        """A buffer for the tensor's storage."""
        storage = tensor.untyped_storage()
        number = self.new(Buffer(storage.nbytes() // tensor.itemsize, tensor.dtype, **fields))
        self._numbers[storage] = number
        return number

    def new(self, buffer: Buffer) -> int:
        self._bytes += buffer.nbytes
        is_large = buffer.numel > MOST_VALUES or self._bytes > _MOST_BYTES
        if is_large or len(self.buffers) == memory.MOST_BUFFERS:
            raise Untraceable("it is too large to gain")
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def view(self, tensor: Tensor) -> View:
        require_ordinary(tensor)
        storage = tensor.untyped_storage()
        if (number := self._numbers.get(storage)) is None:
            raise Untraceable("a function uses a tensor that it was not given")
        if (self.buffers[number].nbytes, self.buffers[number].dtype) != (
            storage.nbytes(),
            tensor.dtype,
        ):
            raise Untraceable("a tensor changes its size or its dtype in place")
        return View(
            number, int(tensor.storage_offset()), (*tensor.shape,), tensor.stride(), tensor.dtype
        )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, torch_private.operator_name(operator)
        if name == "lift_fresh":  # a tensor of Python's numbers
            self.add(args[0], constant=args[0].flatten().clone())
        given = [*map(self._argument, args)], {n: self._argument(v) for n, v in kwargs.items()}
        node = Aten(operator, *given, [])
        self.read.update(each.buffer for each in node.views)
        found = operator(*args, **kwargs)
        outputs = found if isinstance(found, (tuple, list)) else (found,)
        if not all(each is None or isinstance(each, Tensor) for each in outputs):
            raise Untraceable(f"{name} reads a value inside a function")
        for each in outputs:
            is_new = each is not None and each.untyped_storage() not in self._numbers
            if is_new:
                self.created.append(self.add(each))
            node.results.append(self.view(each) if is_new else None)
        written = [self.view(args[place]) for place in _written(operator, name, args)]
        self.updated.update(each.buffer for each in written)
        if written or (any(node.results) and name not in _UNINITIALISED):
            self._append(name, node, node.results[0] or self.view(outputs[0]))
        return found

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            raise Untraceable("it draws from a generator of its own")
        if isinstance(value, (tuple, list)):
            return [*map(self._argument, value)]
        return self.view(value) if isinstance(value, Tensor) else value

    def _append(self, name: str, node: Aten, first: View) -> None:
        name = name.removesuffix("_")
        if not (name in _ALLOWED or torch.Tag.pointwise in node.operator.tags):
            raise Untraceable(f"a plan can't hold {name}")
        if "index" in name and any(each.dtype in (torch.bool, torch.uint8) for each in node.views):
            raise Untraceable("it indexes by a mask")
        lowered = lowerings.lowered(name, node.args, node.kwargs, first, self.contiguous)
        self.nodes += [node] if lowered is None else lowered

    def contiguous(self, shape: Sizes) -> View:
        number = self.new(Buffer(torch.Size(shape).numel(), torch.float32))
        return View(number, 0, shape, dense_strides(shape, range(len(shape))), torch.float32)


def _written(operator: Any, name: str, args: Any) -> list[int]:
    if name == "native_batch_norm":  # its schema does not say so
        return [place for place in (3, 4) if args[5] and args[place] is not None]
    places = [place for place, _ in torch_private.written_arguments(operator)]
    if any(place >= len(args) or not isinstance(args[place], Tensor) for place in places):
        raise Untraceable(f"{name} writes to its `out`")
    # An operator such as `squeeze_` changes only how a tensor lies.
    return [] if torch.Tag.inplace_view in operator.tags else places


def require_ordinary(tensor: Tensor) -> None:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if is_float and tensor.dtype is not torch.float32 and (tensor.dim() or tensor.requires_grad):
        raise Untraceable("it is not all in float32")
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_neg() or tensor.is_inference() or torch_private.is_zeros(tensor):
        raise Untraceable("it has a tensor of an unusual kind")
