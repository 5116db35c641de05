"""The initial masks, one kind for each `init_method`."""

from __future__ import annotations

from fractions import Fraction

import torch
from torch import Tensor

from nano_accel.sparse import patterns
from nano_accel.sparse.masked import Masked
from nano_accel.sparse.portable import Portable


def draw(method: str | Portable, masked: Masked, generator: torch.Generator) -> Tensor:
    parameter, pattern = masked.parameter, masked.pattern
    if isinstance(method, Portable):
        return masked.checked(method(parameter, masked.target))
    if method == "from_zeros":
        return pattern.mask(pattern.table(parameter != 0), parameter.shape)
    scores = masked.magnitudes()
    if method != "topk":
        scores = random_like(scores, generator)
    if method == "checkerboard":  # the noise decides only where the board's count is not exact
        scores += 2 * pattern.table(_checkerboard(parameter, masked.target))
    chosen = patterns.largest(scores, pattern.counts(scores, masked.target))
    return pattern.mask(chosen, parameter.shape)


def random_like(table: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.rand(table.shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.to(table.device)


def _checkerboard(parameter: Tensor, sparsity: float) -> Tensor:
    """Evenly spaced in each row, and each row one further to the right."""
    kept, period = Fraction(1 - sparsity).limit_denominator(10**6).as_integer_ratio()
    rows = len(parameter) if parameter.dim() > 1 else 1
    places = torch.arange(parameter.numel() // rows) - torch.arange(rows)[:, None]
    board = (places + 1) * kept // period > places * kept // period
    return board.reshape(parameter.shape).to(parameter.device)
