import types

import pytest
import torch
from torch import nn

from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.passes import lr


def job_of_three(**flags):
    return Job(Config(num_processes=3, **flags), group=types.SimpleNamespace(rank=0, size=3))


def test_the_rate_rises_across_calls_and_the_loop_never_sees_it(monkeypatch):
    monkeypatch.setattr(lr, "WARM_UP_STEPS", 4)
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    notes, moves = {}, []
    for _ in range(2):
        job = job_of_three(auto_lr=True)
        job.notes = notes
        with lr.AutoLR().apply(job), job.hooks.installed():
            for _ in range(3):
                weight.data, weight.grad = torch.zeros(()), -torch.ones(())
                optimizer.step()
                moves.append(weight.item())
                assert optimizer.param_groups[0]["lr"] == 1
    assert moves == [1, 1.5, 2, 2.5, 3, 3]


@pytest.mark.parametrize(
    ("flags", "scales"),
    [
        ({}, False),
        ({"auto_lr": True}, True),
        ({"split_batches": False}, True),
        ({"split_batches": False, "auto_lr": False}, False),
    ],
)
def test_only_whole_batches_scale_the_rate(flags, scales):
    assert (lr.AutoLR().skip_reason(job_of_three(**flags)) is None) == scales
