"""Times each operator's implementations against PyTorch's, forward and backward.

python -m benchmarks.operators [name ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.markdown import table
from nano_accel.autotune import timer
from nano_accel.ops import catalog
from nano_accel.ops.candidates import Operator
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


def measure(operator: Operator, arguments: tuple[Any, ...]) -> dict[str, float]:
    """Each implementation's best seconds, over interleaved rounds."""
    candidates = operator.candidates(*arguments)
    assert candidates is not None, f"{operator.name} leaves this case to PyTorch"
    steps = {"PyTorch": timer.step_of(operator.function, arguments)}
    for name, implementation in candidates.implementations.items():
        steps[name] = timer.step_of(implementation, candidates.operands)
    rounds = [timer.times(steps) for _ in range(3)]
    return {name: min(seconds[name] for seconds in rounds) for name in steps}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    names = parser.parse_args(words).names or CASES
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no operator {unknown[0]!r}. Choose from {', '.join(CASES)}")
    if missing := native_library.why_missing():
        parser.error(f"{missing}. Run `make install`")
    torch.manual_seed(0)
    operators, rows = {operator.name: operator for operator in catalog.operators()}, []
    for name in names:
        for label, make in CASES[name].items():
            seconds = measure(operators[name], make())
            plain = seconds.pop("PyTorch")
            ratios = ", ".join(f"{each} {plain / own:.2f}" for each, own in seconds.items())
            rows.append([f"{name}: {label}", f"{plain * 1e3:.1f}", ratios])
    print(f"{cpus.name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print(table(["operator", "PyTorch, ms", "times faster"], rows))


if __name__ == "__main__":
    main()
