import torch

from nano_accel.ops import adam, momentum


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


def _steps(ours, kind, **options):
    weights = [[torch.ones(size) for size in (70_003, 1, 33)] for _ in range(2)]
    own, theirs = (kind(each, 0.1, **options) for each in weights)
    for step in range(3):
        for first, second in zip(*weights, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        theirs.step()
        if not step:
            own.step()
        else:
            assert ours(own, own.param_groups[0], None)
    for first, second in zip(*weights, strict=True):
        yield first, second
        yield from zip(own.state[first].values(), theirs.state[second].values(), strict=True)


def sgd_step(dtype):
    with_momentum = {"momentum": 0.9, "weight_decay": 0.1}
    for options in {}, with_momentum | {"dampening": 0.3}, with_momentum | {"nesterov": True}:
        yield from _steps(momentum.step_sgd, torch.optim.SGD, **options)


def rmsprop_step(dtype):
    for options in {}, {"momentum": 0.9, "weight_decay": 0.1, "alpha": 0.7, "eps": 0.01}:
        yield from _steps(momentum.step_rmsprop, torch.optim.RMSprop, **options)


CASES = {each.__name__: each for each in (adam_step, masked_adam_step, sgd_step, rmsprop_step)}
FLOAT32_ONLY = [*CASES]
