"""The installed PyTorch's own samples for each function that has a rule, and some it lacks."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.graph.rules import given_masks


class Sample(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Functions that PyTorch lists under another name, or that take another's arguments.
_LISTED_AS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__idiv__": "div",
    "__truediv__": "div",
    "__matmul__": "matmul",
    "log_sigmoid": "logsigmoid",
    "attention": "scaled_dot_product_attention",
    "linalg_vector_norm": "linalg.vector_norm",
    "cpu": "neg",
    "detach": "neg",
    "type_as": "view_as",
}


def name_of(function):
    return function.__self__.__name__ if function.__name__ == "__get__" else function.__name__


@functools.cache
def databases():
    """Importing them would forbid every later test to set a flag in `torch.backends`."""
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal import common_utils
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    common_utils.extract_test_fn = lambda: None  # it reads the whole stack's files for each sample
    return op_db, module_db


def of_pytorch(function):
    """The samples that work, and then those that raise."""
    name, found = _listed_name(function), []
    for op in databases()[0]:
        if name in {each.name.removeprefix("nn.functional.") for each in (op, *op.aliases)}:
            torch.manual_seed(0)
            given = [*op.sample_inputs("cpu", torch.float32, requires_grad=True), *_references(op)]
            if op.error_inputs_func:
                given += [each.sample_input for each in op.error_inputs("cpu")]
            found += [Sample(function, (each.input, *each.args), each.kwargs) for each in given]
    return [_adapted(each) for each in found if getattr(each.args[0], "ndim", 0) <= 64]


def _references(op):
    """Some can't be made with gradients, since they mix dtypes."""
    for each in op.reference_inputs("cpu", torch.float32) if op.reference_inputs_func else ():
        yield each.transform(_with_gradient)


def _with_gradient(value):
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().requires_grad_() if is_float else value


def of_ours(function):
    """What models often do, and PyTorch's samples don't."""
    torch.manual_seed(0)
    return [_adapted(Sample(function, *each)) for each in _usual(_listed_name(function))]


def of_module(info):
    for training in (True, False):
        torch.manual_seed(0)
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        for each in info.module_inputs_func(info, **options, training=training):
            made, called = each.constructor_input, each.forward_input
            if called is not None:
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                yield Sample(module, called.args, called.kwargs)


def _listed_name(function):
    name = name_of(function)
    return _LISTED_AS.get(name, name if name.endswith("__") else name.removesuffix("_"))


def _adapted(sample):
    function, args, _ = sample
    if function is torch.where:  # it is listed as the method
        return sample._replace(args=(*args[1::-1], *args[2:]))
    if function is torch.nn.functional.embedding:  # it is listed with the table first
        return sample._replace(args=args[::-1])
    if function is given_masks.dropout:
        return Sample(function, (args[0], _kept(args[0].shape), 0.3), {})
    return _with_kept(sample) if function is given_masks.attention else sample


def _kept(shape):
    return (torch.rand(shape) < 0.7).byte()


def _with_kept(sample):
    (query, key, value, *_), options = sample.args, dict(sample.kwargs)
    mask, is_causal = options.pop("attn_mask", None), options.pop("is_causal", False)
    options.pop("dropout_p", None)
    options["kept"] = _kept((*query.shape[:-1], key.shape[-2]))
    return Sample(sample.function, (query, key, value, mask, 0.3, is_causal), options)


def _learning(*shape) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _call(*args, **kwargs):
    return args, kwargs


def _usual(name):
    rows, edges = _learning(3, 4, 41), torch.tensor([2, 0, 2, 1, 2])
    shapes = (2, 16, 9, 8), (3, 1, 6, 7), (1, 5, 1, 6), (2, 4, 1, 1)
    images = [_learning(*shape) for shape in shapes]
    if name in ("add", "sub", "rsub", "mul", "div", "true_divide") or name.startswith("__r"):
        yield from (_call(rows, number) for number in (41, 0.1, -0.25, 0, 1, 1e-40, 1e39))
        yield from (_call(rows, other, alpha=0.1) for other in (_learning(41), 3))
        yield from (_call(x, _learning(x.shape[1], 1, 1)) for x in images)
    if name == "pow":
        yield from (_call(rows, number) for number in (2, 3, 0.5, -0.5, -1, 1, 0))
    if name in ("clamp", "clip", "hardtanh"):
        bounds = (0, 1), (None, 3), (-0.1, None), (1, 1), (1, -1), (0, math.inf)
        yield from (_call(rows, *each) for each in bounds)
    if name == "clamp":
        yield _call(rows, math.nan, 1)
    if name == "to":
        yield from (_call(rows, each) for each in (torch.float32, "cpu", _learning(1)))
    if name == "where":
        yield from (_call(rows, rows > 0, other) for other in (0.0, -math.inf))
    if name in ("sum", "mean", "var", "softmax"):
        options = {} if name == "softmax" else {"keepdim": True}
        for x, dim in itertools.product((rows, *images), (1, -1)):
            yield _call(x, dim, **options)
    if name in ("layer_norm", "rms_norm"):
        yield from (_call(x, x.shape[-1:], _learning(x.shape[-1])) for x in (rows, *images))
    if name == "dropout":
        yield from (_call(x, 0.3, True, flag) for x in images for flag in (False, True))
    if name == "addmm":
        yield _call(_learning(5), _learning(3, 4), _learning(4, 5))
        yield _call(mat2=_learning(4, 5), mat1=_learning(3, 4), input=_learning(5))
    if name == "index_add":
        yield _call(_learning(3, 4), 0, edges, _learning(5, 4))
    if name == "scatter_add":
        yield _call(_learning(3, 4), 0, edges[:, None].expand(5, 4), _learning(5, 4))
    if name in ("roll", "flip"):
        yield from (_call(x, *[(1, -2)] * (name == "roll"), (1, 2)) for x in images)
    if name in ("amax", "amin", "std", "logsumexp", "cumsum", "log_softmax"):
        yield from (_call(x, dim) for x in images for dim in (1, -1))
    if name in ("norm", "linalg.vector_norm"):
        yield from (_call(x, dim=(2, 3), keepdim=True) for x in images)
    if name == "stack":
        yield from (_call([x, _learning(*x.shape)], dim) for x in images for dim in (0, 2, 4))
    if name == "index_select":
        yield _call(rows, 0, edges)
    if name == "__getitem__":
        yield from (_call(x, torch.tensor([0, 0])) for x in images)
    if name in ("cat", "concat"):
        yield from (_call([x, _learning(*x.shape)], dim) for x in images for dim in (1, 3))
    if name == "scaled_dot_product_attention":
        query, key, value = (_learning(2, 3, 9, 8) for _ in range(3))
        seen = (torch.rand(9, 9) < 0.6) & (torch.arange(9)[:, None] > 1)  # two queries have no key
        added = torch.where(seen, 0, -math.inf)
        for mask in (seen, added, (added + torch.randn(9, 9)).requires_grad_()):
            yield _call(query, key, value, attn_mask=mask)
        yield _call(query, key, value, scale=1 / 41)
    for x in images:
        yield from _of_image(name, x)


def _of_image(name, x):
    channels = x.shape[1]
    x = x.detach()[:, :, 0].clone().requires_grad_() if name.endswith("1d") else x
    if name.endswith("3d"):
        x = _learning(len(x), channels, 4, *x.shape[2:])
    if name == "prelu":
        yield from (_call(x, _learning(count)) for count in (1, channels))
    if name == "instance_norm":
        yield _call(x)
        yield _call(x, weight=_learning(channels), bias=_learning(channels))
    if name.startswith("conv"):
        for groups, size in itertools.product({1, channels}, (1, 3)):
            weight = _learning(channels, channels // groups, *[size] * (x.dim() - 2))
            yield _call(x, weight, _learning(channels), padding=size // 2, groups=groups)
        yield _call(x, bias=_learning(channels), weight=weight, padding=1, groups=groups)
    if name.startswith(("max_pool", "avg_pool")):
        yield from (_call(x, *window) for window in ((1,), (2,), (3, 2, 1)))
        yield _call(x, 3, 2, 1, ceil_mode=True)
    if name.startswith("adaptive"):
        yield from (_call(x, size) for size in (1, 2))
    if name == "interpolate":
        for mode in ("nearest", "nearest-exact", "bilinear"):
            yield from (_call(x, scale_factor=n, mode=mode) for n in (2, 1.1, 2.1))
            yield _call(x, size=(x.shape[2] * 3 // 2, 130), mode=mode)
    if name == "pad":
        for mode in ("constant", "reflect", "replicate", "circular"):
            yield from (_call(x, margins, mode) for margins in ((1, 0, 0, 0), (0, 0, 0, 0)))
    if name == "group_norm":
        yield from (_call(x, groups, _learning(channels)) for groups in (1, channels))
    if name == "batch_norm":
        statistics = torch.randn(channels), torch.rand(channels) + 0.5
        affine = _learning(channels), _learning(channels)
        yield from (_call(x, *statistics, *affine, training) for training in (True, False))
