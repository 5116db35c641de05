"""oneDNN is wrong or corrupts memory on some NHWC convolutions that are right in plain's NCHW."""

import subprocess
import sys

import pytest

SCRIPT = """
import copy, sys, torch
from torch import nn
from nano_accel import accelerate

def gradients(model, x):
    for _ in range(5):
        model(x).square().mean().backward()
    return [each.grad for each in model.parameters()]

torch.manual_seed(0)
cases = [
    (nn.Conv2d(3, 48, 1, 2), (16, 3, 128, 128)),
    (nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.Conv2d(12, 20, 1, 2)), (8, 3, 64, 64)),
    (nn.Conv1d(4, 64, 1, 2), (16, 4, 4096)),
    (nn.Conv2d(1, 64, (5, 3), (1, 2)), (16, 1, 2048, 4)),
    (nn.Conv3d(1, 64, 3, (1, 1, 2)), (4, 1, 64, 64, 4)),
    (nn.Conv2d(64, 1, (125, 1), 2, 63), (100, 64, 1, 1)),
]
for model, shape in cases:
    x, fast = torch.randn(shape), accelerate(gradients, disable=sys.argv[1:])
    found = fast(copy.deepcopy(model), x)
    torch.testing.assert_close(found, gradients(model, x), atol=1e-4, rtol=1e-3)
"""


@pytest.mark.parametrize("disabled", [[], ["tuning"], ["tuning", "graph"]], ids=str)
def test_such_a_convolution_keeps_its_layout(disabled):
    subprocess.run([sys.executable, "-c", SCRIPT, *disabled], check=True)
