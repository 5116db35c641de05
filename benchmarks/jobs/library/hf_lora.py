"""Hugging Face Trainer and PEFT: LoRA on SmolLM2-135M, for the two jobs that train it."""

from __future__ import annotations

import tempfile
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from benchmarks.jobs.data import docstrings
from benchmarks.jobs.library.hf_trainer import QUIET_ON_CPU, losses_of
from benchmarks.jobs.library.pretrained import SMOLLM

TOKENIZER = AutoTokenizer.from_pretrained(SMOLLM)
ROWS = [dict(TOKENIZER(" ".join(words), truncation=True, max_length=96)) for words in docstrings()]


def fine_tune(loading: dict[str, Any], **settings: Any) -> list[float]:
    set_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.1)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(SMOLLM, **loading), lora)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder, per_device_train_batch_size=4, learning_rate=1e-3, **QUIET_ON_CPU, **settings
        )
        collate = DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
        trainer = Trainer(model, args, train_dataset=ROWS, data_collator=collate)
        trainer.train()
    return losses_of(trainer)
