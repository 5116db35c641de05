"""The sharding rules: for each torch function, along which dimensions its work falls apart."""

from __future__ import annotations

from nano_accel.distributed.split.rules import layers, movement, pointwise
from nano_accel.distributed.split.rules.site import Rule

RULES: dict[object, Rule] = movement.RULES | pointwise.RULES | layers.RULES
