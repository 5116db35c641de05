"""Gives attention to our kernel: PyTorch's function, and the products and softmax written out."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nano_accel.graph.nodes import Call, Graph, Node, merged
from nano_accel.graph.rewrites.pointwise import dropout_scale
from nano_accel.graph.rules import movement
from nano_accel.ir.expression import load
from nano_accel.ir.strides import dense_strides
from nano_accel.ops.fused_attention import Attention, Scores

# With fewer queries, as in decoding, packing the keys costs more than the products.
_FEWEST_QUERIES = 8
_FEWEST_MACS = 1 << 18
# Between the product and its softmax, the kernel takes a scale, two terms and a mask.
_DEEPEST_PRODUCT = 5


class _Match:
    """The kernel's operands and settings, as they are found."""

    def __init__(self) -> None:
        self.terms: dict[str, Node] = {}
        self.settings: dict[str, Any] = {}

    def add_bias(self, bias: Node) -> bool:
        """Takes it apart, since a mask that is known already tells which keys are needed."""
        while bias.kind == "copy" and bias.inputs[0].kind != "input" and _may_bypass(bias):
            bias = bias.inputs[0]
        if not _may_bypass(bias):
            return self._add_whole(bias)
        if not self.terms.keys() & {"bias", "mask"} and (filled := _filling(bias)):
            return self.add_mask(*filled[1:], fills_score=False) and self._add("bias", filled[0])
        if bias.options.get("form") is load(0) + load(1) and "addend" not in self.terms:
            known = [each for each in bias.inputs if _is_constant(each)]
            if len(known) == 1:
                return all(map(self._add_whole, bias.inputs))
        return self._add_whole(bias)

    def add_mask(self, mask: Node, fills_where: bool, fill: float, *, fills_score: bool) -> bool:
        self.settings |= {"fills_where": fills_where, "fill": fill, "fills_score": fills_score}
        return self.terms.setdefault("mask", mask) is mask

    def _add_whole(self, bias: Node) -> bool:
        is_free = "addend" not in self.terms and _is_constant(bias)
        replaces_bias = "mask" in self.terms and not self.settings["fills_score"]
        return (
            self._add("addend", bias) if is_free else not replaces_bias and self._add("bias", bias)
        )

    def _add(self, name: str, term: Node) -> bool:
        is_new = name not in self.terms and term.meta.dtype is torch.float32
        self.terms.setdefault(name, term)
        return is_new


def _may_bypass(node: Node) -> bool:
    return not (node.is_reachable and node.meta.requires_grad)


def _is_constant(node: Node) -> bool:
    return node.options.get("is_constant", node.kind == "input") and not node.meta.requires_grad


def _filling(node: Node) -> tuple[Node, Node, bool, float] | None:
    """Of a `where` or a `masked_fill`: the tensor, the mask, where it fills, and the number."""
    form = node.options.get("form")
    if form is None or form.operation != "if_greater" or len(node.inputs) != 2:
        return None
    mask, _, yes, no = form.arguments
    for fill, kept in ((yes, no), (no, yes)):
        if fill.operation == "constant" and kept.operation == mask.operation == "load":
            flags = node.inputs[int(mask.low)]
            if flags.meta.dtype is torch.bool:
                return node.inputs[int(kept.low)], flags, fill is yes, fill.low
    return None


def fuse(graph: Graph) -> bool:
    changed = False
    for node in graph.of_kind("attention", "matmul"):
        found = _built_in(node) if node.kind == "attention" else _written_out(node)
        if found is None:
            continue
        match, query, key, value = found
        *_, length, width = query.meta.shape
        if length < _FEWEST_QUERIES or query.meta.numel * key.meta.shape[-2] < _FEWEST_MACS:
            continue
        if key.meta.shape != value.meta.shape or len(query.meta.shape) not in (3, 4):
            continue
        key, value = _ungrouped(key, value)
        inputs = query, key, value, *match.terms.values()
        places: dict[str, Any] = {name: place for place, name in enumerate(match.terms, 3)}
        scores = Scores(**places, **match.settings)
        kernel = Attention(scores, query.meta.shape, key.meta.shape, False)
        node.call, node.inputs = (
            _call(node, inputs, "+".join(["attention", *match.terms]), kernel),
            inputs,
        )
        changed = True
    return changed


def _call(node: Node, inputs: tuple[Node, ...], name: str, kernel: Attention) -> Call:
    """The key may be a new node, the transpose of the one that was recorded."""
    transposed = inputs[1].options.get("transposes")
    recorded = inputs[0], transposed or inputs[1], *inputs[2:]
    call = merged(node, recorded, "fused", name, kernel=kernel, operator="attention")
    call.needs, plain = kernel.saves, call.plain
    if transposed is not None:
        call.plain = lambda query, key, *others: plain(query, key.mT, *others)
    return call


def _built_in(node: Node) -> tuple[_Match, Node, Node, Node] | None:
    options, match = node.options, _Match()
    match.settings = {"scale": options["scale"], "causal": options["causal"]}
    if options["has_mask"] and node.inputs[3].meta.dtype is torch.bool:
        match.add_mask(node.inputs[3], False, -math.inf, fills_score=False)
    elif options["has_mask"] and not match.add_bias(node.inputs[3]):
        return None
    if options["dropout_scale"] is not None:
        match.terms["dropout"] = node.inputs[-1]
        match.settings["dropout_scale"] = options["dropout_scale"]
    return match, node.inputs[0], node.inputs[1], node.inputs[2]


def _written_out(node: Node) -> tuple[_Match, Node, Node, Node] | None:
    (weights, value), match = node.inputs, _Match()
    match.settings["safe"], shape = False, weights.meta.shape
    if (mask_scale := dropout_scale(weights)) is not None:
        match.settings["dropout_scale"] = mask_scale
        weights, match.terms["dropout"] = weights.inputs
    if not (weights.options.get("is_softmax") and weights.is_private):
        return None
    scores = weights.inputs[0]
    if scores.is_private and (filled := _filling(scores)):
        scores = filled[0]
        match.add_mask(*filled[1:], fills_score=True)
    while scores.is_private and scores.options.get("form") is load(0) + load(1):
        scores, bias = sorted(scores.inputs, key=lambda each: not _has_product(each))
        if not match.add_bias(bias):
            return None
    form = scores.options.get("form")
    if scores.is_private and form and form.arguments == (load(0),) and form.low:
        factors = {"scale": form.low, "divide": 1 / form.low}
        if form.operation in factors:
            scores, match.settings["scale"] = scores.inputs[0], factors[form.operation]
    if scores.kind != "matmul" or not scores.is_private or scores.meta.shape != shape:
        return None
    return match, scores.inputs[0], _transposed(scores.inputs[1]), value


def _has_product(node: Node) -> bool:
    level = [node]
    for _ in range(_DEEPEST_PRODUCT):
        if any(each.kind == "matmul" for each in level):
            return True
        level = [x for n in level if n.kind == "pointwise" and n.is_private for x in n.inputs]
    return False


def _transposed(node: Node) -> Node:
    """Of a view it is one view, so that its rows can still be followed."""
    meta = node.meta
    shape = torch.Size((*meta.shape[:-2], *meta.shape[:-3:-1]))
    meta = meta._replace(shape=shape, strides=(*meta.strides[:-2], *meta.strides[:-3:-1]))
    source, first = node, Tensor.positive
    if node.call and node.kind == "strided" and "whole" not in node.options and not node.is_visible:
        source, first = node.inputs[0], node.call.plain
    call = movement.strided("transpose", source.meta, meta, lambda x: first(x).mT)
    call.options["transposes"] = node
    return Node(call, [source])


def _ungrouped(key: Node, value: Node) -> tuple[Node, Node]:
    """Past the copies that repeat each head of both for its group of queries."""
    found = [_repeated(key), _repeated(value)]
    if found[0] and found[1] and found[0].meta.shape == found[1].meta.shape:
        return found[0], found[1]
    return key, value


def _repeated(node: Node) -> Node | None:
    """For `x[:, :, None].expand(...).reshape(...)`."""
    if node.kind != "reshape" or node.is_reachable or len(node.meta.shape) != 4:
        return None
    expanded = node.inputs[0]
    if expanded.kind != "strided" or len(expanded.meta.shape) != 5 or expanded.is_visible:
        return None
    (batch, heads, group, *rest), single = expanded.meta.shape, expanded.inputs[0]
    if single.is_reachable or single.kind not in ("strided", "reshape"):
        return None
    source = single.inputs[0]
    shapes = node.meta.shape, single.meta.shape, source.meta.shape
    if shapes != ((batch, heads * group, *rest), (batch, heads, 1, *rest), (batch, heads, *rest)):
        return None
    return source if _keeps_order(single) and _keeps_order(expanded) else None


def _keeps_order(node: Node) -> bool:
    """Whether it walks its source's values in their order, but for dimensions that it repeats."""
    if node.kind == "reshape":
        return True
    strides, offset = node.options["window"]
    walked = [(n, step) for n, step in zip(node.meta.shape, strides, strict=True) if n > 1 and step]
    sizes = [size for size, _ in walked]
    return not offset and tuple(step for _, step in walked) == dense_strides(
        sizes, range(len(sizes))
    )
