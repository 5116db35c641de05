"""LoRA on SmolLM2-135M, loaded as its config says, in bfloat16."""

from __future__ import annotations

from benchmarks.jobs.library.hf_lora import fine_tune


def train() -> list[float]:
    return fine_tune({}, max_steps=4)
