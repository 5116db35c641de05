import torch
import torch.nn.functional as F

from nano_accel.ops.cross_entropy import CrossEntropy


def cross_entropy(dtype):
    for classes, smoothing in [(5, 0.0), (1003, 0.1)]:
        logits, labels = (torch.randn(7, classes) * 5).requires_grad_(), torch.randint(5, (7,))
        kernel, operands = CrossEntropy(2, smoothing, "mean"), (logits.detach(), labels)
        expected = F.cross_entropy(logits, labels, ignore_index=2, label_smoothing=smoothing)
        found = kernel.forward(operands, None, True)
        kept = found.kept, found.state
        grad, _ = kernel.backward(operands, *kept, torch.ones(()), (True, False), None)
        yield found.output, expected
        yield grad, torch.autograd.grad(expected, logits)[0]


CASES = {"cross_entropy": cross_entropy}
FLOAT32_ONLY = ["cross_entropy"]
