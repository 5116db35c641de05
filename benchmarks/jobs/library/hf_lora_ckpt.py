"""LoRA on SmolLM2-135M, in float32 with gradient checkpointing."""

from __future__ import annotations

import torch

from benchmarks.jobs.library.hf_lora import fine_tune


def train() -> list[float]:
    return fine_tune({"dtype": torch.float32}, max_steps=3, gradient_checkpointing=True)
