import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from nano_accel import accelerate, torch_private

pytestmark = [
    pytest.mark.usefixtures("every_pass_applies"),
    pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="PyTorch lacks oneDNN"),
]
INPUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda x: x[:1].expand_as(x),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.integers(1, 6), max_size=3),
    widths=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    bias=st.booleans(),
    frozen=st.sampled_from([None, "weight", "input"]),
    layout=st.sampled_from(list(INPUTS)),
    transposed_weight=st.booleans(),
)
def test_outputs_and_gradients_are_plain(
    both, rows, widths, bias, frozen, layout, transposed_weight
):
    def function(model, x):
        output = model(INPUTS[layout](x))
        output.mul_(2).square().mean().backward()
        return output, x.grad, [parameter.grad for parameter in model.parameters()]

    torch.manual_seed(0)
    model = nn.Linear(*widths, bias)
    if transposed_weight:
        model.weight.data = model.weight.data.t().contiguous().t()
    model.weight.requires_grad_(frozen != "weight")
    x = torch.randn(*rows, widths[0], requires_grad=frozen != "input")
    assert_close(*both(function, model, x), atol=1e-5, rtol=1e-5)


def test_forward_and_backward_really_run_through_onednn(monkeypatch):
    calls, kernel = [], torch_private.onednn_linear
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *a: calls.append(1) or kernel(*a))
    model = nn.Linear(4, 4)
    accelerate(lambda: model(torch.ones(4, 4, requires_grad=True)).sum().backward())()
    assert len(calls) == 3


def test_the_users_own_autocast_is_kept():
    @accelerate
    def function(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(torch.ones(4, 4))

    assert function(nn.Linear(4, 4)).dtype is torch.bfloat16


def test_a_wrong_shape_raises_the_plain_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        accelerate(lambda model: model(torch.ones(4, 5)))(nn.Linear(4, 4))
