import array
import itertools

import torch
import torch.nn.functional as F

from nano_accel import accelerate
from nano_accel.capture import loop
from nano_accel.ir.expression import load
from nano_accel.ops import gemm, layouts
from nano_accel.ops.pointwise import Pointwise
from nano_accel.runtime.tape import FIRST_SLOT, Memory
from nano_accel.runtime.tracing import Tracer
from nano_accel.system.patching import patched


class Calling(torch.nn.Linear):
    def forward(self, function, *operands):
        return function(*operands)


def planned(function, *operands):
    """Pairs of results and of gradients, with ours from the second step of a plan."""

    def steps():
        model, leaves = Calling(1, 1), [each.clone().requires_grad_() for each in operands]
        for _ in range(2):
            y = model(function, *leaves)
            values, loss = y.detach().clone(), (y * torch.randn(y.shape)).square().sum()
            del y
            loss.backward()
        return values, *(each.grad for each in leaves)

    fast, found = accelerate(steps, disable=["allocator", "blas"]), []
    with patched(loop, "_FIRST_WAIT", 0):
        for each in (fast, steps):
            torch.manual_seed(0)
            found.append(each())
    assert fast.report.uses["plans"] == 2
    return zip(*found, strict=True)


def programs(dtype):
    def function(x):
        y = x.abs() + 0.1
        waves = (y * 7).sin() + (y * 3e6).cos().detach() + (-y).expm1() + y.log1p()
        return (y.log() + waves).clamp(-1, 0.5).mean(0) * torch.minimum(y, y[:1]).sum(0)

    yield from planned(function, torch.randn(7, 37))


def products(dtype):
    """Every height and width of a tile, a panel's edges, and shapes that threads share."""
    shapes = [*zip(range(1, 15), itertools.cycle((1, 17, 130)), range(1, 99, 7))]
    for rows, depth, columns in (
        *shapes,
        (200, 70, 90),
        (20, 300, 400),
        (40, 300, 290),
        (1100, 37, 21),
    ):
        operands = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
        yield from planned(F.linear, *operands)
    for count, rows, depth, columns in ((5, 9, 20, 33), (2, 70, 90, 80), (4, 30, 280, 260)):
        yield from planned(
            torch.bmm, torch.randn(count, rows, depth), torch.randn(count, depth, columns)
        )


def indices(dtype):
    rows, places = torch.randint(9, (4, 5)), torch.randint(21, (4, 5, 3))

    def function(table):
        picked = F.embedding(rows, table, padding_idx=2) + table[rows - 9]
        return picked.gather(2, places).index_select(1, rows[0] % 5)

    yield from planned(function, torch.randn(9, 21))


def tape(dtype):
    """With a table of pointers, a result that is checked, and more scratch than a thread keeps."""

    def function(a, b):
        product = gemm.multiply(a, b, None, torch.float32)
        doubled = Pointwise(load(0) * 2, product.shape, ()).forward([product], None, False).output
        return doubled + product if layouts.is_finite(product) else None

    tracer, given = Tracer(FIRST_SLOT), [torch.randn(300, 700), torch.randn(700, 900)]
    for each in given:
        tracer.give(each)
    output = tracer.watch(function, *given)
    own, (a, b) = tracer.finish([output]), map(torch.randn_like, given)
    for left in (a, a / 0):
        table = array.array("q", [0, 0, left.data_ptr(), b.data_ptr()])
        stop = own.run(memory := Memory([None, None, left, b], table))
        assert (stop is None) == (left is a)
        if stop is None:
            yield memory.tensor(own.outputs[0]), 3 * (a @ b)


CASES = {
    "plan: programs": programs,
    "plan: products": products,
    "plan: indices": indices,
    "plan: tape": tape,
}
FLOAT32_ONLY = [*CASES]
