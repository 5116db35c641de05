import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nano_accel.ops import adam
from nano_accel.system import native_library


@pytest.mark.skipif(not native_library.loaded(), reason="no native library")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    "options",
    [{"weight_decay": 0}, {"weight_decay": 0.1}, {"eps": 0}, {"amsgrad": True}, {"maximize": True}],
    ids=str,
)
def test_our_adam_is_adam_on_used_and_unused_rows(both, monkeypatch, kind, options):
    def function(model):
        optimizer = kind(model.parameters(), lr=0.01, **options)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randint(101, (9,))).square().sum().backward()
            optimizer.step()
        return model.weight, optimizer.state_dict()["state"]

    seen, call = set(), native_library.call
    monkeypatch.setattr(native_library, "call", lambda *a: seen.add(a[0]) or call(*a))
    found = both(function, nn.Embedding(101, 70))
    assert_close(*found, atol=1e-6, rtol=1e-5, equal_nan=True)
    assert ("adam_step" in seen) == {"amsgrad", "maximize"}.isdisjoint(options)


@pytest.mark.skipif(not native_library.loaded(), reason="no native library")
@pytest.mark.parametrize("decoupled", [False, True])
def test_our_adam_rounds_alike_whole_and_in_pieces(decoupled):
    settings = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    settings["decoupled_weight_decay"] = decoupled
    whole = torch.rand(4, 1000)
    pieces = whole.clone()
    adam.step([(*whole, torch.tensor(2.0))], settings)
    adam.step([(*piece, torch.tensor(2.0)) for piece in pieces.split(40, 1)], settings)
    assert torch.equal(whole, pieces)
