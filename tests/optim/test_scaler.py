import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from nano_accel.optim.scaler import LossScaler, gradients_are_finite


@given(st.lists(st.booleans(), max_size=12), st.integers(1990, 1999))
def test_the_scale_and_its_state_dict_follow_grad_scalers(overflows, good_steps):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    ours, theirs = LossScaler({}), torch.amp.GradScaler("cpu")
    state = theirs.state_dict() | {"scale": 512.0, "_growth_tracker": good_steps}
    for each in (ours, theirs):
        each.load_state_dict(state)
    for overflow in overflows:
        optimizer.zero_grad()
        theirs.scale(weight.sum() * (math.inf if overflow else 1)).backward()
        ours.count_good_step() if gradients_are_finite([weight]) else ours.back_off()
        theirs.step(optimizer)
        theirs.update()
        assert ours.state_dict() == theirs.state_dict()


def test_a_fixed_scale_is_neither_replaced_nor_taken_over():
    fixed, dynamic = LossScaler({}, 128.0), LossScaler({})
    fixed.load_state_dict(dynamic.state_dict())
    dynamic.load_state_dict(fixed.state_dict())
    assert (fixed.scale, dynamic.scale) == (128, 2**15)


def test_finite_gradients_whose_sum_overflows_are_no_overflow():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.full((2,), 3e38)
    assert gradients_are_finite([weight])
