"""Split calls through our own kernels, which float64 and small tensors never reach."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from nano_accel import accelerate
from nano_accel.autotune import Tuner
from nano_accel.system import native_library
from nano_accel.system.patching import patched

pytestmark = pytest.mark.skipif(not native_library.loaded(), reason="no native library")


def gradients(model, loader):
    stages, call = set(), native_library.call
    with patched(native_library, "call", lambda *words: stages.add(words[0]) or call(*words)):
        for (x,) in loader:
            model(x).sin().mean().backward()
    return stages


@pytest.mark.parametrize("split, each, more", [(True, 8, 1), (False, 8, 0), (True, 3, 1)])
def test_batch_norms_statistics_and_gradients_are_the_whole_batchs(workers, split, each, more):
    """Our kernel takes 4 rows or more. So with 3 each and one more, only worker 0 could use it."""
    torch.manual_seed(0)
    rows = each * workers + more
    layers = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2))
    plain, data = copy.deepcopy(model), TensorDataset(torch.randn(rows, 3, 32, 32) + 1)
    gradients(plain, DataLoader(data, rows))
    flags = {"split_batches": split, "auto_lr": False, "channels_last": True}
    flags["disable"] = ["tuning", "graph"]
    fast = accelerate(gradients, num_processes=workers, **flags)
    stages = fast(model, DataLoader(data, rows if split else each))
    assert "norm_statistics" in stages
    assert ("norm_merge_statistics" in stages) == (each >= 4)
    assert stages >= {"norm_forward", "norm_gradient_sums", "norm_input_gradient"}
    assert_close(model.state_dict(), plain.state_dict())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-3)


def test_large_dropout_masks_are_plains(workers):
    def function(model, x):
        return [model(x).detach() for _ in range(3)], torch.get_rng_state()

    model, x = nn.Sequential(nn.Linear(8, 2048), nn.Dropout(0.3)), torch.randn(12, 8)
    found, fast = [], accelerate(function, num_processes=workers, disable="tuning")
    for each in (function, fast):
        torch.manual_seed(0)
        found.append(each(model, x))
    assert_close(*found)
    assert fast.report.models["Sequential"].shared == 3


def test_a_large_lstm_with_dropout_is_split(workers):
    def function(model, x):
        def choose(self, tuning_key, options, measure):
            return "ours" if "ours" in options else options[-1]

        with patched(Tuner, "choose", choose):
            return gradients(lambda x: model(x)[0], [[x]] * 3), [p.grad for p in model.parameters()]

    model, x = nn.LSTM(64, 64, 2, batch_first=True, dropout=0.3), torch.randn(40, 48, 64)
    found, fast = [], accelerate(function, num_processes=workers, disable="tuning")
    for each in (function, fast):
        torch.manual_seed(0)
        found.append(each(copy.deepcopy(model), x))
    assert found[1][0] >= {"lstm_forward", "lstm_backward"}
    assert_close(found[0][1], found[1][1], atol=1e-6, rtol=1e-3)
    assert fast.report.models["LSTM"].shared == 3
