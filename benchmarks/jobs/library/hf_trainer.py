"""What the jobs on Hugging Face's Trainer set and read."""

from __future__ import annotations

from typing import Any

QUIET_ON_CPU = {
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
}


def losses_of(trainer: Any) -> list[float]:
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]
