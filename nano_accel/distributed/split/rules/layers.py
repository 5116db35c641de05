"""Sharding rules for products, convolutions, norms, lookups, recurrences and the loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nano_accel.distributed.split.operation import Axis
from nano_accel.distributed.split.rules.site import Rule, Site, fake
from nano_accel.graph.nodes import Meta
from nano_accel.graph.rules import given_masks
from nano_accel.graph.rules.signature import spelled
from nano_accel.ir.strides import dense_strides
from nano_accel.ops import dropout

RECURRENCES = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def _leading(site: Site, count: int, *tensors: Tensor | None) -> list[Axis]:
    """The first dimensions of these operands are the result's."""
    site.starts = not any(each is not None and site.is_weight(each) for each in tensors)
    return [site.axis(dict.fromkeys(tensors, dim), dim) for dim in range(count)]


def _linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    site.macs = input.numel() * len(weight)
    is_usual = weight.dim() == 2 and (bias is None or bias.dim() == 1)
    return _leading(site, input.dim() - 1, input) if is_usual else None


def _bilinear(site: Site, input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Any:
    site.macs = input1.shape[:-1].numel() * weight.numel()
    return _leading(site, input1.dim() - 1, input1, input2)


def _matmul(site: Site, input: Tensor, other: Tensor, added: Tensor | None = None) -> Any:
    if min(input.dim(), other.dim()) < 2:
        return _leading(site, input.dim() - 1, input)
    site.macs, site.starts = site.result.numel() * input.shape[-1], not site.is_weight(input)
    batches = site.aligned(input, other, added, but=[-2, -1])
    return batches + site.aligned(input, added)[-2:-1]


def _addmm(site: Site, input: Tensor, first: Tensor, second: Tensor, **_: Any) -> Any:
    return _matmul(site, first, second, input)


def _einsum(site: Site, equation: str, *_: Any) -> list[Axis] | None:
    given, result = equation.replace(" ", "").split("->")
    terms = dict(zip(site.tensors, given.split(","), strict=True))
    if "." in equation or any(len({*term}) < len(term) for term in terms.values()):
        return None
    lengths = {c: n for each, term in terms.items() for c, n in zip(term, each.shape, strict=True)}
    site.macs, site.starts = math.prod(lengths.values()), not site.is_weight(site.tensors[0])
    return [
        site.axis({each: term.find(letter) for each, term in terms.items()}, dim)
        for dim, letter in enumerate(result)
    ]


def _convolution(site: Site, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Any:
    is_transposed = "transpose" in site.function.__name__
    site.macs = (input if is_transposed else site.result).numel() * weight.shape[1:].numel()
    return _leading(site, 1, input) if input.dim() == weight.dim() else None


def _by_image(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis] | None:
    """Without a batch, the first dimension has the channels, which these don't mix either."""
    site.ask_for_strides(input.dim() - 1)
    return [site.axis({input: 0}, 0)] if len(site.tensors) == 1 else None


def _of_images(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis] | None:
    return _by_image(site, input) if input.dim() == 4 else None


def _by_sample(site: Site, input: Tensor, *_: Any, **__: Any) -> list[Axis] | None:
    site.ask_for_strides(input.dim() - 1)
    return _leading(site, 1, input) if input.dim() > 1 else None


def _layer_norm(site: Site, input: Tensor, normalized_shape: Any, *_: Any, **__: Any) -> Any:
    return _leading(site, input.dim() - len(normalized_shape), input)


def _instance_norm(
    site: Site, input: Tensor, running_mean: Any = None, running_var: Any = None, **_: Any
) -> Any:
    return _by_sample(site, input) if running_mean is None and running_var is None else None


def _batch_norm(
    site: Site,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    **_: Any,
) -> list[Axis] | None:
    if training:
        site.kind = "batch_norm"
        site.writes = [each for each in (running_mean, running_var) if each is not None]
    return _by_sample(site, input) if len(site.writes) != 1 else None


def _attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> list[Axis] | None:
    if not query.dim() == key.dim() == value.dim() > 2 or not 0 <= dropout_p < 1:
        return None
    site.macs, site.starts, mask = 2 * site.result.numel() * key.shape[-2], True, None
    if dropout_p:
        shape = (*site.result.shape[:-1], key.shape[-2])
        strides = dense_strides(shape, range(len(shape)))
        mask = fake(Meta(shape, strides, torch.uint8, False))
        site.prepare = lambda *_: [dropout.kept(shape, strides, dropout_p)]
        given = query, key, value, attn_mask, float(dropout_p), is_causal
        site.call_instead(given_masks.attention, *given, **options, kept=mask)
    axes = site.aligned(query, key, value, attn_mask, mask, but=[-2, -1])
    return axes[:-1] if options.get("enable_gqa") else axes


def _in_range(count: int, ignored: int | None = None, place: int = 0) -> Any:
    """An id that is out of range must raise on the user's line."""

    def prepare(*operands: Tensor) -> list[Tensor] | None:
        ids = operands[place]
        low, high = (ids if ignored is None else ids.masked_fill(ids == ignored, 0)).aminmax()
        return [] if int(low) >= 0 and int(high) < count else None

    return prepare


def _lookup(site: Site, input: Tensor, weight: Tensor, **options: Any) -> list[Axis] | None:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return None
    site.prepare = _in_range(len(weight))
    is_sparse = options["sparse"] or (2 * input.numel() < len(weight))
    site.kind = "lookup" if is_sparse and options.get("mode") != "max" else "other"
    if site.function is F.embedding:
        return _leading(site, input.dim(), input)
    return _leading(site, 1, input, options["per_sample_weights"]) if input.dim() == 2 else None


def _recurrence(
    site: Site, input: Tensor, state: Any, weights: Sequence[Tensor], *options: Any
) -> list[Axis] | None:
    """A fake tensor would go through every step, so only the first is taken."""
    _, layers, drops, training, _, batch_first = options
    if (drops and training and layers > 1) or torch.is_autocast_enabled("cpu"):
        return None
    time, states = int(batch_first), [state] if isinstance(state, Tensor) else state
    first, *ends = site.function(input.narrow(time, 0, 1), state, weights, *options)
    shape = *input.shape[:2], first.shape[2]
    strides = dense_strides(shape, (time, 1 - time, 2))
    site.result = fake(Meta(torch.Size(shape), strides, first.dtype, first.requires_grad)), *ends
    site.macs, site.starts = input.shape[:2].numel() * sum(map(Tensor.numel, weights)), True
    return [site.axis({input: 1 - time} | dict.fromkeys(states, 1), 1 - time, 1)]


def _cell(site: Site, input: Tensor, state: Any, *weights: Tensor | None) -> list[Axis]:
    site.macs = len(input) * sum(each.numel() for each in weights if each is not None)
    return _leading(site, 1, input, *([state] if isinstance(state, Tensor) else state))


def _cross_entropy(site: Site, input: Tensor, target: Tensor, **options: Any) -> Any:
    if not is_by_sample(input, target, options) or options["reduction"] != "none":
        return None
    site.prepare = _in_range(input.shape[1], options["ignore_index"], 1)
    return [site.axis({input: 0, target: 0}, 0)]


def is_by_sample(input: Tensor, target: Tensor, options: dict[str, Any]) -> bool:
    """Whether this cross-entropy has a class for each sample, and no weights."""
    is_usual = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    return is_usual and input.dim() > 1 and target.dtype is torch.int64


def _ranks(names: str) -> list[Any]:
    return spelled(" ".join(f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3)), [F])


_BY_RULE: dict[Rule, list[Any]] = {
    _linear: [F.linear],
    _bilinear: [F.bilinear],
    _matmul: spelled("matmul __matmul__ mm bmm"),
    _addmm: spelled("addmm baddbmm"),
    _einsum: [torch.einsum],
    _convolution: _ranks("conv conv_transpose"),
    _by_image: [*_ranks("max_pool avg_pool adaptive_avg_pool adaptive_max_pool"), F.interpolate],
    _of_images: [F.pixel_shuffle, F.pixel_unshuffle, F.unfold, F.local_response_norm],
    _by_sample: [F.group_norm, F.prelu],
    _layer_norm: [F.layer_norm, F.rms_norm],
    _instance_norm: [F.instance_norm],
    _batch_norm: [F.batch_norm],
    _attention: [F.scaled_dot_product_attention],
    _lookup: [F.embedding, F.embedding_bag],
    _recurrence: [*RECURRENCES],
    _cell: spelled("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", [torch]),
    _cross_entropy: [F.cross_entropy],
}
RULES = {function: rule for rule, functions in _BY_RULE.items() for function in functions}
