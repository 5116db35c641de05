import torch

from nano_accel import accelerate
from nano_accel.capture import loop
from nano_accel.system.patching import patched


def segment(dtype):
    def losses(layer, x):
        for _ in range(2):
            y = layer(x).abs()
            loss = (y.log().clamp(-1, 0.5).mean(0) * torch.minimum(y, y[:1]).sum(0)).sum()
            del y
            loss.backward()
        return loss, layer.weight.grad, layer.bias.grad

    fast, x, found = accelerate(losses, disable="allocator"), torch.randn(7, 19), []
    with patched(loop, "_FIRST_WAIT", 0):
        for function in (fast, losses):
            torch.manual_seed(0)
            found.append(function(torch.nn.Linear(19, 37), x))
    assert fast.report.uses["plans"] == 2
    yield from zip(*found, strict=True)


CASES = {"segment": segment}
FLOAT32_ONLY = [*CASES]
