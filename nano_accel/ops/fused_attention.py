"""Our attention kernel, with masks, biases, dropout and grouped heads. csrc/attention has it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nano_accel.autotune import magnitude
from nano_accel.ops import arithmetic, layouts, parts
from nano_accel.ops.candidates import Candidates
from nano_accel.ops.fusion import Forward, Gradients, Kernel, Unfit
from nano_accel.ops.rows import LiveRows
from nano_accel.system import native_library

# Up to this many keys for each value of a head, the probabilities are no larger than the other
# activations, and are kept. Beyond it backward computes them again.
_KEPT_BY_WIDTH = 2
# With a side below this, rounding costs more than it saves. A head must fit one block.
_FEWEST_TO_ROUND, _WIDEST_TO_ROUND = 32, 512


class Scores(NamedTuple):
    """As in csrc/api/attention.h. The first four are places among the operands."""

    bias: int | None = None
    addend: int | None = None
    mask: int | None = None
    dropout: int | None = None
    scale: float = 1.0
    dropout_scale: float = 1.0
    fill: float = -math.inf
    fills_where: bool = False
    fills_score: bool = False
    causal: bool = False
    safe: bool = True


def coarse_for(query: Sequence[int], key: Sequence[int]) -> tuple[str, ...]:
    """The coarse arithmetics that it may use on float32 operands of these shapes."""
    fits = min(*query[-2:], key[-2]) >= _FEWEST_TO_ROUND and query[-1] <= _WIDEST_TO_ROUND
    return arithmetic.allowed() if fits else ()


class Attention(Kernel):
    """The first operands are the query, the key and the value, with or without a head dimension.

    A forward pass's state is its coarse arithmetic or None, which its backward pass then has too.
    """

    def __init__(
        self, scores: Scores, query: Sequence[int], key: Sequence[int], bf16: bool
    ) -> None:
        self.scores, self._rank = scores, len(query)
        self.saves = {0, 1, 2, *(place for place in scores[:4] if place is not None)}
        heads = (query[1], key[1]) if self._rank == 4 else (1, 1)
        sizes = query[0], *heads, query[-2], key[-2], query[-1]
        block = native_library.call("attention_block", (*sizes, 0, bf16, False, False))
        self._shapes = {
            each: (*sizes, block, bf16, each == arithmetic.INT16, each == arithmetic.BF16)
            for each in (None, arithmetic.INT16, arithmetic.BF16)
        }
        self._of_scores = (*query[:-1], key[-2])
        is_short = key[-2] <= _KEPT_BY_WIDTH * query[-1]
        self._kept = (
            native_library.call("attention_probabilities_size", self._shapes[None]) * is_short
        )

    def needed_keys(self, operands: Sequence[Tensor | None], rows: LiveRows | None) -> Tensor:
        """A flag for each row of the key. An operand that is not known yet may be None."""
        batch, _, heads, _, keys, *_ = shape = self._shapes[None]
        needed = torch.empty(batch * heads * keys, dtype=torch.bool, device="cpu")
        scores = self._scores(operands, rows, drops=False)
        native_library.call("attention_needed_keys", scores, shape, needed)
        return needed

    def forward(self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool) -> Forward:
        found = None
        if coarse := coarse_for(operands[0].shape, operands[1].shape):
            with torch.set_grad_enabled(keeps):  # which tells the tuner if it is for training
                candidates = self._candidates(operands, rows, keeps, coarse)
                found = arithmetic.run_fastest("attention", candidates)
        return found or self.into(self._new(operands[0]), operands, rows, keeps, None)

    def _candidates(
        self, operands: Sequence[Tensor], rows: LiveRows | None, keeps: bool, offered: Sequence[str]
    ) -> Candidates:
        @torch.no_grad()
        def run(coarse: str | None, is_timed: bool, *given: Tensor) -> Forward | None:
            forward = self.into(self._new(given[0]), given, rows, keeps, coarse)
            if is_timed and keeps:
                wanted = tuple(each.requires_grad for each in given)
                self.backward(given, forward.kept, coarse, forward.output, wanted, rows)
            return None if is_timed else forward

        batch, heads, _, queries, keys, width, *_ = self._shapes[None]
        size = f"{magnitude(batch * heads)}x{magnitude(queries)}x{magnitude(keys)}x{width}"
        kind = "causal " * self.scores.causal + "masked " * (len(operands) > 3)
        ways = {"fused": functools.partial(run, None)}
        ways |= {f"{each} fused": functools.partial(run, each) for each in offered}
        found = Candidates(
            f"{kind}fused attention on {size}",
            (False, *operands),
            ways,
            native=ways,
            is_counted=False,
        )
        return found._replace(timed=lambda: found._replace(operands=(True, *operands)))

    def into(
        self,
        output: Tensor,
        operands: Sequence[Tensor],
        rows: LiveRows | None,
        keeps: bool,
        coarse: str | None,
    ) -> Forward:
        kept = (layouts.floats(self._kept),) if keeps and self._kept else ()
        tensors = [*map(self._by_head, (*operands[:3], output))]
        given = tensors, self._scores(operands, rows), kept[0] if kept else None
        if not native_library.call("attention_forward", *given, self._shapes[coarse]):
            raise Unfit  # which masked places a NaN reaches depends on the order of the work
        return Forward(output, kept, coarse)

    def backward(
        self,
        operands: Sequence[Any],
        kept: Sequence[Tensor],
        state: Any,
        grad: Tensor,
        wanted: tuple[bool, ...],
        rows: LiveRows | None,
    ) -> Gradients:
        # If they are parts of one tensor, their gradients are that one's with no copy.
        tiles = parts.new_like(operands[:3]) if operands[0].stride(-1) == 1 else None
        found: list[Any] = [*(tiles or map(self._new, operands[:3])), *[None] * (len(wanted) - 3)]
        bias = self.scores.bias
        of_bias = layouts.floats(*self._of_scores) if bias and wanted[bias] else None
        tensors = [*map(self._by_head, (*operands[:3], None))]
        grads = [*map(self._by_head, (*found[:3], grad))]
        given = of_bias, self._scores(operands, rows), kept[0] if kept else None
        if not native_library.call(
            "attention_backward", tensors, grads, *given, self._shapes[state]
        ):
            raise Unfit
        if bias and of_bias is not None:
            found[bias] = of_bias.sum_to_size(operands[bias].shape)
        return found

    def _new(self, like: Tensor) -> Tensor:
        """With a token's heads side by side, as the layers around it have them."""
        if self._rank == 3:
            return like.new_empty(like.shape)
        _, heads, length, width = like.shape
        return like.new_empty_strided(like.shape, (length * heads * width, width, heads * width, 1))

    def _scores(self, operands: Sequence[Any], rows: LiveRows | None, drops: bool = True) -> Any:
        places = *self.scores[:3], self.scores.dropout if drops else None
        given = (None if place is None else operands[place] for place in places)
        terms = (None if each is None else self._over_scores(each) for each in given)
        return *map(self._by_head, terms), rows and rows.flags, *self.scores[4:]

    def _over_scores(self, term: Tensor) -> Tensor:
        keys = self._of_scores[-1]
        if term.shape[-1:] != (keys,) or term.stride(-1) != 1:
            term = term.expand(*term.shape[:-1], keys).contiguous()
        return term.expand(self._of_scores)

    def _by_head(self, tensor: Tensor | None) -> tuple[Any, ...]:
        """As `HeadTensor`."""
        if tensor is None:
            return None, 0, 0, 0
        if tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
            tensor = tensor.contiguous()
        strides = tensor.stride()
        return tensor, strides[0], strides[1] * (self._rank == 4), strides[-2]
