import contextlib
import copy

import oracle
import pytest
import torch
import torch.nn.functional as F
from every_worker import check, in_workers, own
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import nano_accel
from nano_accel.engine import execute
from nano_accel.system.patching import patched

WORDS = 20_000


class Lookup(nn.Module):
    def __init__(self, use="once"):
        super().__init__()
        self.use, self.table = use, nn.Embedding(WORDS, 8, padding_idx=0)
        self.out = nn.Linear(8, 2)

    def forward(self, ids):
        x = self.table(ids)
        if self.use == "twice":
            x = x * self.table(ids // 2)
        elif self.use == "tied":
            x = x * F.linear(x, self.table.weight).tanh().mean(-1, keepdim=True)
        elif self.use in ("checkpointed", "reentrant"):
            again = self.use == "reentrant"
            x = checkpoint(lambda x: x * self.table(ids // 2), x, use_reentrant=again)
        return self.out(x)


@contextlib.contextmanager
def counting_sums():
    """Gives a list of how many values each all-reduce moved."""
    group, counts = execute.current() and execute.current().job.group, [0]

    def counted(tensors, *args, plain=group and group.all_reduce):
        counts.append(sum(tensor.numel() for tensor in tensors))
        plain(tensors, *args)

    with patched(group, "all_reduce", counted) if group else contextlib.nullcontext():
        yield counts


@pytest.mark.parametrize(
    ("use", "processes"),
    [("twice", 3), *((use, 2) for use in ("once", "tied", "checkpointed", "reentrant", "penalty"))],
)
def test_only_touched_rows_are_all_reduced_where_they_are_known(use, processes):
    def train(model):
        with counting_sums() as counts:
            for deferred in (False, True, True, False):
                loss = model(own(torch.randint(WORDS, (6, 3)))).square().mean()
                if use == "penalty":
                    loss = loss + model.table.weight.square().sum()
                with nano_accel.no_sync() if deferred else contextlib.nullcontext():
                    loss.backward()
        if nano_accel.world_size() > 1 and torch.__version__ >= "2.13":  # older may not tell rows
            assert (max(counts) < WORDS) == (use in ("once", "twice"))

    check(lambda: (train, Lookup(use)), processes)


def test_rows_are_averaged_after_a_local_backward_and_an_uneven_end():
    def train(model, loader):
        for step, ids in enumerate(loader):
            with nano_accel.local() if step == 1 else contextlib.nullcontext():
                model(ids).sum().backward()

    with oracle.seeded():
        model, plain, ids = Lookup(), Lookup(), torch.randint(WORDS, (7, 2, 3))
    plain.load_state_dict(model.state_dict())
    in_workers(train)(model, DataLoader(ids, None))
    (plain(ids[:6]).sum() / 2 + plain(ids[6]).sum()).backward()
    oracle.assert_same(model, plain)


@contextlib.contextmanager
def overlapping():
    """Gives this host's group the interface of one between hosts. Yields what has happened."""
    running, events = execute.current(), []

    def start_all_reduce(tensors, purpose, scale):
        events.append("start")
        sums = [tensor.clone() for tensor in tensors]
        running.job.group.all_reduce(sums, purpose, scale)
        return lambda: events.append("finish") or list(map(torch.Tensor.copy_, tensors, sums))

    with contextlib.ExitStack() as stack:
        if running:
            stack.enter_context(patched(running.job.group, "start_all_reduce", start_all_reduce))
            stack.enter_context(patched(running.data_parallel.gradients, "_overlaps", True))
        yield events


class Deep(nn.Module):
    def __init__(self, again=False):
        super().__init__()
        self.again, self.norm = again, nn.BatchNorm1d(400)
        self.first, self.second, self.third = (nn.Linear(400, 400) for _ in range(3))

    def forward(self, x, swap=False):
        x = self.norm(self.first(x))
        if self.again:
            x = checkpoint(self.third, x, use_reentrant=True)
        return self.second(self.third(x)) if swap else self.third(self.second(x))


@pytest.mark.parametrize("again", [False, True])
def test_buckets_start_during_backward_and_give_the_plain_gradients(again):
    def train(model):
        with overlapping() as events:
            for _ in range(2):
                model(own(torch.randn(6, 400))).square().mean().backward()
        if nano_accel.world_size() > 1 and not again:
            assert events == (["start"] * 3 + ["finish"] * 3) * 2

    check(lambda: (train, Deep(again)))


@pytest.mark.parametrize("differ", [False, True])
def test_buckets_overlap_backward_only_where_the_graphs_are_alike(differ):
    def train(model, loader):
        with overlapping() as events:
            for x in loader:
                model(x, differ and nano_accel.rank() == 1).square().mean().backward()
        return events

    with oracle.seeded():
        model, plain, x = Deep().eval(), Deep().eval(), torch.randn(2, 3, 400)
    plain.load_state_dict(model.state_dict())
    events = in_workers(train)(model, DataLoader(x, None))
    torch.stack([plain(x[0]), plain(x[1], differ)]).square().mean().backward()
    oracle.assert_same(model, plain)
    assert bool(events) != differ


class SumsOfViews(nn.Module):
    """Autograd gives `a`, `b` and the start of `longer` one and the same gradient memory."""

    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.rest = (nn.Parameter(torch.randn(32)) for _ in range(3))
        self.longer, self.out = nn.Parameter(torch.randn(64)), nn.Linear(8, width)

    def forward(self, x):
        joined = torch.cat([self.a.view(4, 8) + self.b.view(4, 8), self.rest.view(4, 8)])
        return self.out(x @ (joined + self.longer.view(8, 8)))


@pytest.mark.parametrize("width", [2, 5000])
def test_gradients_that_share_memory_are_averaged_once(workers, width):
    def gradients(model, x):
        model(own(x)).square().mean().backward()
        assert model.a.grad.data_ptr() == model.b.grad.data_ptr()
        return [parameter.grad.clone() for parameter in model.parameters()]

    torch.manual_seed(0)
    model, x = SumsOfViews(width).double(), torch.randn(12, 8).double()
    plain = gradients(copy.deepcopy(model), x)
    torch.testing.assert_close(in_workers(gradients, num_processes=workers)(model, x), plain)
