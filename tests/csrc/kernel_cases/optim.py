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


def masked_adam_step(dtype):
    theirs, mask = torch.randn(5003, requires_grad=True), torch.rand(5003) < 0.1
    ours, state, step = theirs.detach().clone(), torch.zeros(2, 5003), torch.zeros(())
    optimizer = torch.optim.AdamW([theirs], 0.1)
    for _ in range(3):
        theirs.grad = torch.randn(5003)
        optimizer.step()
        adam.step([(ours, theirs.grad, *state, step)], optimizer.param_groups[0], masks=[mask])
    yield ours, theirs * mask
    yield state[0], optimizer.state[theirs]["exp_avg"] * mask
    yield state[1], optimizer.state[theirs]["exp_avg_sq"] * mask


CASES = {"adam_step": adam_step, "masked_adam_step": masked_adam_step}
FLOAT32_ONLY = [*CASES]
