"""Which torch functions can be deferred, and what is known of a result before it is computed."""

from __future__ import annotations

from nano_accel.graph.rules import images, layers, movement, pointwise, unfused
from nano_accel.graph.rules.signature import SAME, Rule, Signature, Site

RULES: dict[object, Rule] = (
    movement.RULES | pointwise.RULES | layers.RULES | images.RULES | unfused.RULES
)

__all__ = ["RULES", "SAME", "Signature", "Site"]
