"""Fine-tunes DistilBERT to tell prose from code, with the usual `model(**batch).loss` loop.

    pip install transformers
    python examples/finetune_text.py --num-processes 2

The model comes from the Hugging Face hub, or from a folder that you name with --model. The text is
the Python standard library's source: a line of a docstring is prose, and a statement is code.
"""

from __future__ import annotations

import argparse
import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from nano_accel import accelerate

PROSE, CODE = range(2)


def labelled_lines(count: int) -> list[tuple[str, int]]:
    """Different lines, half of each kind, in a random order."""
    found: tuple[set[str], set[str]] = (set(), set())
    for file in sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                found[PROSE].add(docstring.splitlines()[0])
            elif isinstance(node, (ast.Assign, ast.Return)):
                found[CODE].add(ast.unparse(node).splitlines()[0])
        if min(map(len, found)) >= 2 * count:
            break
    each = min((count + 1) // 2, *map(len, found))
    lines = [(x, kind) for kind in (PROSE, CODE) for x in random.sample(sorted(found[kind]), each)]
    return random.sample(lines, len(lines))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Any]) -> None:
    model.train()
    for step, batch in enumerate(loader, 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}/{len(loader)}: loss {loss.item():.4f}")


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader[Any]) -> float:
    model.eval()
    hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in loader]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes DistilBERT to tell prose from code.")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--plain", action="store_true", help="train without nano_accel")
    parser.add_argument("--num-processes", type=int, default=1)
    parser.add_argument("--precision", help="64, 32, 16 or bf16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lines", type=int, default=400, help="a fifth are kept for the test")
    args = parser.parse_args()
    if args.lines < 5:
        parser.error("--lines must be at least 5")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    fast = accelerate(train, num_processes=args.num_processes, precision=args.precision)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    samples: Any = [
        {**tokenizer(line, truncation=True, max_length=32), "labels": kind}
        for line, kind in labelled_lines(args.lines)
    ]
    held_out, collate = len(samples) // 5, DataCollatorWithPadding(tokenizer)
    training = DataLoader(samples[held_out:], batch_size=16, shuffle=True, collate_fn=collate)
    test = DataLoader(samples[:held_out], batch_size=16, collate_fn=collate)

    (train if args.plain else fast)(model, optimizer, training)
    if not args.plain:
        print(fast.report)
    print(f"test accuracy {accuracy(model, test):.2%}")


if __name__ == "__main__":
    main()
