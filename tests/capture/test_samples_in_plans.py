"""PyTorch's own samples, of every operator that it can differentiate, give its result in a plan."""

import functools
import math
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from nano_accel import accelerate
from nano_accel.ops import lowerings
from nano_accel.system import pytree

sys.path.append(str(Path(__file__).parents[1] / "graph"))
import samples

KINKS = torch.tensor([0.0, 0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 6, 1e-40, 1e20, math.inf, math.nan])
# Their results hold whatever was in the memory, or PyTorch itself hangs or crashes on NaNs.
LEFT_OUT = "empty", "linalg.", "svd", "pca_lowrank", "matrix_exp", "pinverse", "ctc_loss", "fft."
LEFT_OUT += ("grid_sample",)
# Where their NaNs are, at an infinity or an overflow, differs between PyTorch's own kernels.
OVERFLOWING = "gelu", "layer_norm", "matmul"
PARTS = 8


class Calling(nn.Linear):
    def forward(self, function):
        return function()


def variants(sample, index):
    """Other values in the same shapes, and so through the same plan: last at kinks and ties."""
    generator = torch.Generator().manual_seed(index)
    is_transposed = index % 2

    def changed(turn, x):
        if not x.is_floating_point():
            return x
        own = x.detach().clone()
        if is_transposed and own.dim() > 1:
            own = own.mT.contiguous().mT
        if turn == 1:
            own *= 0.75
        if turn > 1 and x.requires_grad:
            values = KINKS[:10] if turn == 2 else KINKS
            own.copy_(values[torch.randint(len(values), x.shape, generator=generator)])
        return own.requires_grad_(x.requires_grad)

    given = (sample.input, *sample.args), sample.kwargs
    return [pytree.map_tensors(lambda x, n=turn: changed(n, x), given) for turn in range(4)]


def outcomes(op, sample, index):
    model, found = Calling(1, 1), []
    for args, kwargs in variants(sample, index):
        torch.manual_seed(0)
        try:
            facts, values, loss = called(model, functools.partial(op.op, *args, **kwargs))
            loss.backward()
        except Exception as error:
            found.append(type(error))
            model.bias.sum().backward()
            continue
        gradients = [x.grad for x in pytree.tensors((args, kwargs)) if x.is_leaf]
        found.append((facts, values + gradients, torch.rand(1).item()))
    return found


def called(model, function):
    """The outputs themselves are dropped, or PyTorch would take those that have saved nothing."""
    outputs = pytree.tensors(model(function))
    learning = (y for y in outputs if y.requires_grad and not y.is_complex())
    loss = sum((y * torch.rand(y.shape)).sum() for y in learning) + model.bias.square().sum() * 0
    facts = [(y.dtype, y.shape, y.requires_grad, strides(y)) for y in outputs]
    return facts, [y.detach() for y in outputs], loss


def strides(y):
    pairs = zip(y.shape, y.stride(), strict=True) if y.layout is torch.strided and y.numel() else ()
    return [step for size, step in pairs if size > 1]


def differs(ours, plain, is_extreme):
    if isinstance(plain, type) or isinstance(ours, type):
        return ours is not plain
    if ours[0] != plain[0] or ours[2] != plain[2]:
        return True
    return not all(is_near(*pair, is_extreme) for pair in zip(ours[1], plain[1], strict=True))


def is_near(ours, plain, is_extreme):
    if not isinstance(plain, Tensor) or not isinstance(ours, Tensor):
        return ours is plain
    ours, plain = (
        each.to_dense().to(torch.complex128).abs() * each.to_dense().real.sign()
        if each.is_complex()
        else each.to_dense().double()
        for each in (ours, plain)
    )
    if is_extreme:  # sums of huge values cancel, so only the NaNs must be the same
        return torch.equal(ours.isnan(), plain.isnan())
    size = plain.nan_to_num(0, 0, 0).abs().max().item() if plain.numel() else 0
    return torch.allclose(ours, plain, 1e-4, 2e-5 * max(size, 1), equal_nan=True)


def differences(op, most):
    torch.manual_seed(0)
    given = [*enumerate(op.sample_inputs("cpu", torch.float32, requires_grad=True))]
    given = random.Random(0).sample(given, min(most, len(given)))
    given = [
        pair
        for pair in given
        if all(x.layout is torch.strided for x in pytree.tensors((pair[1].input, pair[1].args)))
        # PyTorch's gradient of the norm of one value is its rounding error, and ours is zero.
        if not ("layer_norm" in op.name and pair[1].input.shape[-1:] == (1,))
    ]
    expected = [outcomes(op, sample, index) for index, sample in given]
    with accelerate() as report:
        found = [outcomes(op, sample, index) for index, sample in given]
    return report.uses.get("plans", 0), [
        f"{op.name}, sample {index}, turn {turn}"
        for (index, _), all_ours, all_plain in zip(given, found, expected, strict=True)
        for turn, pair in enumerate(zip(all_ours, all_plain, strict=True))
        if differs(*pair, turn == 3) and not (turn == 3 and op.name.endswith(OVERFLOWING))
    ]


def operators():
    usable = (op for op in samples.databases()[0] if torch.float32 in op.supported_dtypes("cpu"))
    return [op for op in usable if op.supports_autograd and not any(n in op.name for n in LEFT_OUT)]


def check(chosen, most):
    found = {op.full_name: differences(op, most) for op in chosen}
    wrong = [each for _, own in found.values() for each in own]
    assert not wrong, "\n".join(wrong)
    return {name for name, (planned, _) in found.items() if planned}


@pytest.mark.filterwarnings("ignore")
def test_some_samples_of_each_operator_that_we_lower():
    names = {*lowerings.LOWERINGS, "softmax", "log_softmax", "linear"}
    names |= {"conv1d", "conv2d", "nll_loss", "batch_norm", "layer_norm", "logsigmoid", "pad"}
    chosen = [
        op for op in operators() if op.name.rpartition(".")[2] in names and op.name.count(".") != 1
    ]
    unplanned = {op.full_name for op in chosen} - check(chosen, 6)
    assert unplanned <= {"sgn", "softmax.with_dtype", "log_softmax.with_dtype"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_the_samples_of_every_operator(part):
    assert len(check(operators()[part::PARTS], 24)) > 10


SIZES = torch.linspace(-149, 127.9, 100_000, dtype=torch.float64).exp2().float()
NEAR_ONE, WAVES = 1 + torch.linspace(-0.4, 0.5, 50_000), torch.linspace(-30, 30, 100_001)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("log", [SIZES, NEAR_ONE]),
        ("log1p", [SIZES[SIZES > 1e-37], -NEAR_ONE / 1.501]),
        ("expm1", [WAVES, WAVES / 30, SIZES[(SIZES > 1e-37) & (SIZES < 80)]]),
        ("sin", [WAVES, SIZES[SIZES > 1e-37]]),
        ("cos", [WAVES, SIZES]),
    ],
)
def test_an_elementary_function_is_within_three_units_in_the_last_place(name, parts):
    model, x = Calling(1, 1), torch.cat(parts).requires_grad_()
    with accelerate() as report:
        y = model(getattr(x, name))
        y.sum().backward()
    exact = getattr(x.detach().double(), name)()
    assert report.uses["plans"] and ((y - exact).abs() <= 3 * 2**-23 * exact.abs() + 1e-10).all()
