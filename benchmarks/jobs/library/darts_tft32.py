"""Darts: the Temporal Fusion Transformer, on a series cast to float32."""

from __future__ import annotations

import numpy as np
from darts import TimeSeries
from darts.models import TFTModel

LENGTH = 500
STEPS = np.arange(LENGTH)
VALUES = 0.5 + 0.2 * np.sin(STEPS * np.pi / 6) + np.random.default_rng(0).normal(0, 0.03, LENGTH)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
SERIES = TimeSeries.from_values(VALUES.astype(np.float32))


def train() -> list[float]:
    model = TFTModel(
        24, 12, hidden_size=64, add_relative_index=True, n_epochs=6, random_state=0,
        pl_trainer_kwargs={"accelerator": "cpu", **QUIET},
    )  # fmt: skip
    model.fit(SERIES)
    return [p.norm().item() for p in model.model.parameters()]
