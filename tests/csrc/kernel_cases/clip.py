import torch

from nano_accel.ops import clip


def clipping(dtype):
    grads = [torch.randn(count) for count in (1, 37, 70_001)]
    expected = torch.cat(grads)
    yield (norm := clip.total_norm(grads)), expected.norm()
    assert clip.scale(grads, 100, norm)
    yield torch.cat(grads), expected * 100 / expected.norm()


CASES = {"clipping": clipping}
FLOAT32_ONLY = ["clipping"]
