"""Whisper-tiny fine-tuned on made-up spectra, padded to 30 seconds as its extractor does."""

from __future__ import annotations

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperTokenizer, set_seed

from benchmarks.jobs.library.pretrained import WHISPER

TOKENIZER = WhisperTokenizer.from_pretrained(WHISPER, language="english", task="transcribe")
RANDOM = np.random.default_rng(0)
SPECTRA = np.full((8, 80, 3000), -0.6, np.float32)
SPECTRA[:, :, :500] = RANDOM.normal(0.2, 0.4, (8, 80, 500))
WORDS = [
    "the",
    "a",
    "low",
    "high",
    "tone",
    "rises",
    "falls",
    "slowly",
    "quickly",
    "and",
    "then",
    "stops",
    "again",
]
TEXTS = [" ".join(RANDOM.choice(WORDS, RANDOM.integers(8, 20))) for _ in range(8)]


def train() -> list[float]:
    set_seed(0)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-5), []
    for start in range(0, 6, 2):
        text = TOKENIZER(TEXTS[start : start + 2], padding=True, return_tensors="pt")
        labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]
        spectra = torch.from_numpy(SPECTRA[start : start + 2])
        loss = model(input_features=spectra, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
