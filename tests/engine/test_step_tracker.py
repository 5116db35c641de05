import torch

from nano_accel.engine.step_tracker import StepTracker
from nano_accel.hooks import Hooks


def test_a_new_optimizer_does_not_inherit_the_count_of_one_that_was_freed():
    tracker, hooks = StepTracker(), Hooks()
    tracker.attach(hooks)
    weights = [torch.zeros(1, requires_grad=True)]
    with hooks.installed():
        for _ in range(20):
            optimizer = torch.optim.SGD(weights)
            optimizer.step(), optimizer.step()
            del optimizer
    assert tracker.step == 2
