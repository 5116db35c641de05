import torch

from nano_accel.ops import adam


def adam_step(dtype):
    for decoupled, decay in [(False, 0.0), (False, 0.1), (True, 0.1)]:
        theirs = torch.randn(5003, requires_grad=True)
        ours, state = theirs.detach().clone(), torch.zeros(2, 5003)
        optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(
            [theirs], 0.1, weight_decay=decay
        )
        step = torch.zeros(())
        for _ in range(2):
            theirs.grad = torch.randn(5003) * (torch.arange(5003) > 1000)
            optimizer.step()
            adam.step([(ours, theirs.grad, *state, step)], optimizer.param_groups[0])
        yield ours, theirs


CASES = {"adam_step": adam_step}
FLOAT32_ONLY = ["adam_step"]
