"""sentence-transformers: all-MiniLM-L6-v2 on (title, body) pairs with in-batch negatives."""

from __future__ import annotations

import tempfile

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import set_seed

from benchmarks.jobs.data import docstrings
from benchmarks.jobs.library.hf_trainer import QUIET_ON_CPU, losses_of
from benchmarks.jobs.library.pretrained import MINILM

DOCS = docstrings()
PAIRS = Dataset.from_dict(
    {"anchor": [" ".join(w[:8]) for w in DOCS], "positive": [" ".join(w[8:80]) for w in DOCS]}
)


def train() -> list[float]:
    set_seed(0)
    model = SentenceTransformer(MINILM, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        args = SentenceTransformerTrainingArguments(
            folder, max_steps=12, per_device_train_batch_size=16, learning_rate=2e-5, **QUIET_ON_CPU
        )
        trainer = SentenceTransformerTrainer(
            model=model, args=args, train_dataset=PAIRS, loss=MultipleNegativesRankingLoss(model)
        )
        trainer.train()
    return losses_of(trainer)
