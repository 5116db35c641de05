import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.contenders import peers, preloads
from benchmarks.contenders.catalog import CONTENDERS
from benchmarks.jobs import loops
from benchmarks.jobs.groups import TINY


def losses(name, job):
    loop = loops.build(job, 1)
    epoch = CONTENDERS[name].prepare(peers.Place(False), loop._replace(loader=loop.loader[:20]))
    return epoch()["losses"]


@pytest.fixture(autouse=True)
def distributions_keep_checking(monkeypatch):
    """A tuned peer turns the checks off for its whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("name", ["tuned", "ours", "jax"])
@pytest.mark.parametrize("job", TINY)
def test_a_contender_trains_a_tiny_loop_as_plain_does(name, job):
    if name == "jax":
        pytest.importorskip("optax", reason="JAX is in the environment of `make install-peers`")
    expected = losses("plain", job)
    assert expected[-1] < expected[0]
    assert losses(name, job) == pytest.approx(expected, rel=1e-3)


class Convolution(nn.Conv2d):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def test_tuning_by_hand_fuses_the_optimizer_and_its_trials_leave_no_trace():
    def train(model, optimizer, loader):
        gradients = [weight.grad for weight in model.parameters()]
        return optimizer.defaults["fused"], gradients, model(**loader[0])["loss"].item()

    def epoch(peer):
        torch.manual_seed(0)
        model, loader = Convolution(4, 4, 3), [{"x": torch.randn(8, 4, 32, 32)}]
        loop = loops.Loop(model, torch.optim.AdamW(model.parameters()), loader, train)
        return peer(peers.Place(False), loop)()

    assert epoch(peers.tuned) == (True, [None, None], pytest.approx(epoch(peers.plain)[2]))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this PyTorch has no MKL")
def test_mkl_takes_a_tuned_peers_cpu_for_intels(tmp_path):
    script = "import torch; x = torch.ones(256, 256); x @ x"
    variables = os.environ | preloads.variables(tmp_path) | {"MKL_VERBOSE": "1"}
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert "Extensions" in said  # on another maker's it names no instruction set


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp_ranks_load_each_sample_once_and_keep_the_global_batch(ranks):
    shares = []
    for rank in range(ranks):
        torch.manual_seed(0)
        shares.append(list(peers.share_of(DataLoader(range(24), 8, True), rank, ranks)))
    batches = [torch.cat(parts) for parts in zip(*shares, strict=True)]
    assert list(map(len, batches)) == [8, 8, 8]
    assert sorted(torch.cat(batches).tolist()) == list(range(24))


def test_ranks_share_ready_batches_only_if_they_are_made_of_rows():
    (batch,) = peers.share_of([{"x": torch.arange(4)}], 1, 2)
    assert batch["x"].tolist() == [1, 3]
    with pytest.raises(ValueError, match="not made of rows"):
        peers.share_of([{"x": torch.ones(4), "edges": torch.ones(2, 9)}], 1, 2)
