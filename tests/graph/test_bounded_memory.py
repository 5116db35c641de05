"""What waits to be computed is bounded, and weights are not copied."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from models import Language, learn, padded
from torch import nn
from torch.profiler import profile

from nano_accel import accelerate


@pytest.mark.parametrize("flags", [{}, {"num_processes": 2, "disable": "tuning"}], ids=str)
def test_a_sampling_loop_frees_the_noise_of_earlier_turns(as_plain, flags):
    class Sampler(nn.Linear):
        def forward(self, x):
            drawn = []
            for _ in range(200):
                noise = torch.randn(x.shape)
                x = 0.5 * super().forward(x).tanh() + noise
                drawn.append(weakref.ref(noise))
                alive.append(sum(each() is not None for each in drawn) * noise.nbytes)
            return x

    alive = []
    function = torch.no_grad()(lambda model: model(torch.ones(1 << 15, 8)))
    as_plain(function, Sampler(8, 8), **flags)
    assert 2 << 20 < max(alive) < 70 << 20


def test_a_call_of_many_operations_is_computed_in_parts(as_plain):
    class Long(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(10_000):
                x = x.view(-1, 8).detach() * 1.0
            return x

    assert "graph" in as_plain(learn, Long(8, 8)).uses


@pytest.mark.parametrize("has_labels", [False, True])
def test_frozen_weights_from_a_mapped_file_are_not_copied(tmp_path, has_labels):
    class Wide(Language):
        def __init__(self):
            super().__init__()
            self.out = nn.Sequential(
                nn.Linear(16, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 16)
            )
            self.head = nn.Linear(16, 30 if has_labels else 1000)

    @accelerate
    def step(model):
        tokens, labels = padded()
        outputs = model(tokens, labels if has_labels else None)
        loss = outputs.get("loss") or F.cross_entropy(outputs["logits"][:, 0], tokens[:, 0])
        loss.backward()
        outputs.clear()

    model = Wide()
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    model.requires_grad_(False).embedding.requires_grad_()
    step(model)
    with profile(record_shapes=True) as profiled:
        step(model)
    assert "skipped_rows" in step.report.uses
    copies = [each for each in profiled.events() if each.name == "aten::clone"]
    assert not any([1000, 1000] in each.input_shapes for each in copies)
