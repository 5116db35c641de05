"""Times each operator's implementations against PyTorch's, forward and backward.

python -m benchmarks.studies.operators [name ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.reports.markdown import table
from nano_accel.autotune import timer
from nano_accel.ops import catalog, message_passing
from nano_accel.ops.candidates import Implementation, Operator
from nano_accel.system import cpus, native_library


def _dense(*shape: int) -> Tensor:
    return torch.randn(shape).requires_grad_()


def _nhwc(*shape: int) -> Tensor:
    return torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()


def _recurrent(gates: int, steps: int, batch: int, width: int) -> tuple[Any, ...]:
    state, weights = _dense(1, batch, width), [_dense(gates * width, width) for _ in range(2)]
    for weight in weights:  # as the layers start, or the gradient would grow without bound
        torch.nn.init.uniform_(weight, -(width**-0.5), width**-0.5)
    states = [state] * 2 if gates == 4 else state
    return _dense(steps, batch, width), states, weights, False, 1, 0.0, True, False, False


# For each operator, the arguments of its torch function, by a label for each case.
CASES: dict[str, dict[str, Callable[[], tuple[Any, ...]]]] = {
    "matmul": {"2048x256 to 1024": lambda: (_dense(2048, 256), _dense(1024, 256), _dense(1024))},
    "attention": {"16x4x128x64": lambda: tuple(_dense(16, 4, 128, 64) for _ in range(3))},
    "convolution": {
        "3x3, 64 on 32x28x28": lambda: (_nhwc(32, 64, 28, 28), _dense(64, 64, 3, 3), None, 1, 1),
        "7x7 by 2, 3 to 64": lambda: (_nhwc(16, 3, 112, 112), _dense(64, 3, 7, 7), None, 2, 3),
        "depthwise, 96": lambda: (_nhwc(16, 96, 40, 40), _dense(96, 1, 3, 3), None, 1, 1, 1, 96),
    },
    "pooling": {"2x2 on 64x64x28x28": lambda: (_nhwc(64, 64, 28, 28), 2)},
    "batch_norm": {
        "32x64x28x28": lambda: (_nhwc(32, 64, 28, 28), None, None, _dense(64), _dense(64), True)
    },
    "group_norm": {"32x64x28x28": lambda: (_nhwc(32, 64, 28, 28), 8, _dense(64), _dense(64))},
    "gelu": {"2048x1024": lambda: (_dense(2048, 1024),)},
    "dropout": {"2048x256": lambda: (_dense(2048, 256), 0.1)},
    "lstm": {
        "48x32x128": lambda: _recurrent(4, 48, 32, 128),
        "30x16x50": lambda: _recurrent(4, 30, 16, 50),
    },
    "gru": {
        "56x32x64": lambda: _recurrent(3, 56, 32, 64),
        "100x1x50": lambda: _recurrent(3, 100, 1, 50),
    },
}


def aggregate_in_pytorch(
    x: Tensor, source: Tensor, weight: Tensor | None, target: Tensor, base: Tensor | None, rows: int
) -> Tensor:
    """What `message_passing.aggregate` computes, in PyTorch's operators."""
    messages = x.index_select(0, source)
    if weight is not None:
        messages = (messages.unflatten(1, (weight.shape[1], -1)) * weight[:, :, None]).flatten(1)
    return (x.new_zeros(rows, x.shape[1]) if base is None else base).index_add(0, target, messages)


def _graph(columns: int, heads: int, learns: bool) -> tuple[Any, ...]:
    source, target = torch.randint(5000, (2, 50_000))
    weight = torch.rand(50_000, heads).requires_grad_(learns)
    return _dense(5000, columns), source, weight, target, None, 5000


# Chains of torch functions that run as one: PyTorch's way, ours, and the cases.
FUSED: dict[str, tuple[Implementation, Implementation, dict[str, Callable[[], Any]]]] = {
    "aggregate": (
        aggregate_in_pytorch,
        message_passing.aggregate,
        {
            "50,000 edges x 64": lambda: _graph(64, 1, learns=False),
            "50,000 edges x 10": lambda: _graph(10, 1, learns=False),
            "50,000 edges x 8 learned heads x 8": lambda: _graph(64, 8, learns=True),
        },
    ),
}


def measure(operator: Operator, arguments: tuple[Any, ...]) -> dict[str, float]:
    """Each implementation's best seconds, over interleaved rounds."""
    candidates = operator.candidates(*arguments)
    assert candidates is not None, f"{operator.name} leaves this case to PyTorch"
    steps = {"PyTorch": timer.step_of(operator.function, arguments)}
    for name, implementation in candidates.implementations.items():
        steps[name] = timer.step_of(implementation, candidates.operands)
    return _best(steps)


def _best(steps: dict[str, Callable[[], None]]) -> dict[str, float]:
    rounds = [timer.times(steps) for _ in range(3)]
    return {name: min(seconds[name] for seconds in rounds) for name in steps}


def _timed_cases(name: str) -> Iterator[tuple[str, dict[str, float]]]:
    if name in CASES:
        (operator,) = (each for each in catalog.operators() if each.name == name)
        yield from ((label, measure(operator, make())) for label, make in CASES[name].items())
        return
    plain, ours, cases = FUSED[name]
    for label, make in cases.items():
        given = make()
        steps = {"PyTorch": timer.step_of(plain, given), "ours": timer.step_of(ours, given)}
        yield label, _best(steps)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.operators", description=__doc__)
    known = [*CASES, *FUSED]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; default: all")
    names = parser.parse_args(words).names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no operator {unknown[0]!r}. Choose from {', '.join(known)}")
    if missing := native_library.why_missing():
        parser.error(f"{missing}. Run `make install`")
    torch.manual_seed(0)
    rows = []
    for name in names:
        for label, seconds in _timed_cases(name):
            plain = seconds.pop("PyTorch")
            ratios = ", ".join(f"{each} {plain / own:.2f}" for each, own in seconds.items())
            rows.append([f"{name}: {label}", f"{plain * 1e3:.1f}", ratios])
    print(f"{cpus.name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print(table(["operator", "PyTorch, ms", "times faster"], rows))


if __name__ == "__main__":
    main()
