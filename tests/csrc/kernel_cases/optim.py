import torch

from nano_accel.ops import adam


def adam_step(dtype):
    for decoupled, decay in [(False, 0.0), (False, 0.1), (True, 0.1)]:
        theirs = torch.randn(5003, requires_grad=True)
        ours, state = theirs.detach().clone(), torch.zeros(2, 5003)
        optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(
            [theirs], 0.1, weight_decay=decay
        )
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": decay}
        for step in (1.0, 2.0):
            theirs.grad = torch.randn(5003) * (torch.arange(5003) > 1000)
            optimizer.step()
            lists = [ours], [theirs.grad], [state[0]], [state[1]], [], [torch.tensor(step)]
            assert adam.step(decoupled, *lists, **settings)
        yield ours, theirs


CASES = {"adam_step": adam_step}
FLOAT32_ONLY = ["adam_step"]
