"""Sharded tables against the plain call, in float64."""

import copy
import functools
import io
import pickle
import threading

import every_worker
import oracle
import pytest
import torch
import torch.nn.functional as F
from every_worker import in_workers, own
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import nano_accel
from nano_accel import NanoAccelError, NanoAccelWarning, is_main, local

ROWS = 23


class Net(nn.Module):
    def __init__(self, rows=ROWS, width=3, **options):
        super().__init__()
        self.table = nn.Embedding(rows, width, **options)
        self.bag = nn.EmbeddingBag(rows + 2, width, **options)
        self.head = nn.Linear(width, 1)

    def forward(self, ids):
        return self.head((self.table(ids).sum(1) * self.bag(ids)).tanh())


def batches(count=3, rows=ROWS):
    return [(torch.randint(rows, (6, 3)), torch.randn(6, 1)) for _ in range(count)]


def nothing(model, optimizer):
    return None


def fit(model, optimizer, data, before=nothing, after=nothing):
    losses, seen = [], []
    for ids, targets in data:
        optimizer.zero_grad()
        loss = F.mse_loss(model(own(ids)), own(targets))
        loss.backward()
        losses.append(loss.item())
        seen.append(before(model, optimizer))
        optimizer.step()
        seen.append(after(model, optimizer))
    return nano_accel.all_reduce(torch.tensor(losses)), seen


def case(optimizer=optim.Adam, build=Net, function=fit, **callbacks):
    def make():
        model = build()
        sparse = optimizer is optim.SparseAdam
        trained = [model.table.weight, model.bag.weight] if sparse else model.parameters()
        train = functools.partial(function, **callbacks)
        return train, model, optimizer(trained, lr=0.05), batches(rows=len(model.table.weight))

    return make


def check(make, workers=2, **flags):
    """Gives what the report says of the tables."""
    report = every_worker.check(make, workers, **{"shard_embeddings": True, **flags})
    return {**report.applied, **report.skipped}["shard_embeddings"]


def stays_split(make, workers=2, **flags):
    text = check(make, workers, **flags)
    assert "is split" in text and "because" not in text
    return text


MOMENTUM = functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1)
NESTEROV = functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True)
DENSE = [
    *(optim.SGD, MOMENTUM, NESTEROV, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
]


@pytest.mark.parametrize("optimizer", DENSE)
def test_dense_gradients_train_as_plain_and_the_table_never_moves(optimizer):
    text = stays_split(case(optimizer, functools.partial(Net, padding_idx=4)))
    assert f"table is split, at most {-(-ROWS // 2)} of {ROWS} rows" in text
    assert "bag is split" in text and "copies" not in text


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_sparse_gradients_train_as_plain(workers, optimizer):
    stays_split(case(optimizer, functools.partial(Net, sparse=True, padding_idx=-1)), workers)


@pytest.mark.parametrize("rows", [1, 2, 40_000])
def test_tables_with_fewer_rows_than_workers_and_with_many_pages(workers, rows):
    stays_split(case(build=functools.partial(Net, rows, 16)), workers)


@settings(max_examples=10)
@example(lengths=[0, 3], kind="sum", padding=None, last=True, sparse=False, dtype=torch.int32)
@given(
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=6),
    kind=st.sampled_from(["sum", "weighted", "mean", "max"]),
    padding=st.none() | st.integers(0, 4),
    last=st.booleans(),
    sparse=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_bags_with_offsets_and_weights(lengths, kind, padding, last, sparse, dtype):
    def train(bag, optimizer, ids, offsets, weights):
        for _ in range(2):
            optimizer.zero_grad()
            bag(ids, offsets, weights).sin().sum().backward()
            optimizer.step()

    def make():
        options = {"padding_idx": padding, "include_last_offset": last}
        mode = kind.replace("weighted", "sum")
        bag = nn.EmbeddingBag(5, 2, mode=mode, sparse=sparse and kind != "max", **options)
        ids = torch.randint(5, (sum(lengths),), dtype=dtype)
        offsets = torch.tensor([0, *lengths]).cumsum(0)[: None if last else -1].to(dtype)
        weights = torch.rand(len(ids), requires_grad=True) if kind == "weighted" else None
        return train, bag, optim.SGD(bag.parameters(), lr=0.3), ids, offsets, weights

    stays_split(make)


def clip_by_hand(model, optimizer):
    grads = [p.grad for p in model.parameters()]
    total = sum(grad.data.norm(2).item() ** 2 for grad in grads) ** 0.5
    for grad in grads:
        grad.data.mul_(0.1 / total)
    return total, model.table.weight.grad.view(-1).sum()


def decay_by_hand(model, optimizer):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.grad.add_(parameter, alpha=0.1)
        model.table.weight.clamp_(-1, 1).mul_(torch.linspace(1, 0.9, ROWS)[:, None])
        model.table.weight[-1].zero_()
        model.bag.weight.data[2] = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: clip_grad_norm_(model.parameters(), 0.1),
        lambda model, _: clip_grad_norm_(model.parameters(), 0.1, norm_type="inf"),
        lambda model, _: clip_grad_value_(model.parameters(), 0.01),
        clip_by_hand,
        decay_by_hand,
    ],
)
def test_clipping_and_other_changes_in_place_move_no_table(change):
    assert "copies" not in stays_split(case(MOMENTUM, before=change))


def read_in_many_ways(model, optimizer):
    weight = model.table.weight
    with torch.no_grad():
        found = [weight.shape, len(weight), weight[ROWS - 2].clone(), weight.T @ weight]
        found += [weight.tolist(), repr(weight)[:40], weight[torch.tensor([1, 20])]]
    with torch.inference_mode():
        found.append(weight.T.reshape(-1).tolist())
    found += [torch.as_tensor(weight.data, dtype=torch.cfloat), (weight.grad**2).sum()]
    found += [pickle.loads(pickle.dumps(weight)), copy.deepcopy((model, optimizer.state_dict()))]
    return [*found, optimizer.state[weight]["exp_avg"].mean(0)]


def replace_gradient(model, optimizer):
    model.table.weight.grad = model.table.weight.grad * 0.5


def roll_back(model, optimizer):
    buffer = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], buffer)
    nn.init.normal_(model.table.weight)
    changed = model.table.weight.detach().clone()
    buffer.seek(0)
    for owner, state in zip((model, optimizer), torch.load(buffer), strict=True):
        owner.load_state_dict(state)
    return changed, model.cpu().table.weight.dtype.itemsize


@pytest.mark.parametrize(
    "callbacks",
    [
        {"after": read_in_many_ways},
        {"after": roll_back},
        {"before": replace_gradient},
        {"before": lambda model, _: clip_grad_norm_(model.parameters(), 0.1, foreach=True)},
        # What is kept without a copy goes on showing the same memory, as in the plain call.
        {"after": lambda model, _: (model.state_dict(), model.table.weight.grad)},
    ],
)
def test_direct_reads_and_state_dicts_see_the_whole_table(callbacks):
    stays_split(case(**callbacks))


def test_three_workers_clip_and_read_the_whole_table():
    stays_split(case(before=clip_by_hand, after=read_in_many_ways), 3)


def test_a_state_dict_from_before_the_call_follows_the_table():
    def make():
        _, model, optimizer, data = case()()
        state = model.state_dict()
        after = lambda *_: state["table.weight"].clone()  # noqa: E731
        return functools.partial(fit, after=after), model, optimizer, data

    stays_split(make)


def test_one_worker_saves_and_evaluates_alone(workers, tmp_path):
    def alone(model, optimizer):
        if is_main():  # the others are already on their way to the step
            torch.save(model.state_dict(), tmp_path / "main.pt")
            with local(), torch.no_grad():
                output = model(torch.arange(21).view(7, 3))
            return output, torch.load(tmp_path / "main.pt"), model.bag.weight.grad.norm()

    def together(model, optimizer):
        torch.save(optimizer.state_dict(), tmp_path / "all.pt")
        return torch.load(tmp_path / "all.pt"), is_main() and model.bag.weight.grad.clone()

    stays_split(case(before=alone, after=together), workers)


def accumulate(model, optimizer, data):
    for place, (ids, targets) in enumerate(data * 2):
        with nano_accel.no_sync():
            F.mse_loss(model(own(ids)), own(targets)).backward()
        (model.table(ids[0, 0]).sum() + model.bag(ids[:1]).square().sum()).backward()
        if place % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=place == 1)


def make_all_inside(model, optimizer, data):
    fit(model, optim.Adagrad(model.parameters()), data)
    other = Net()
    return other, fit(*nano_accel.setup(other, optim.Adam(other.parameters())), data)


class Checkpointed(Net):
    def forward(self, ids):
        return checkpoint(super().forward, ids, use_reentrant=False)


def frozen():
    model = Net()
    model.table.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"function": accumulate},
        {"function": make_all_inside},
        {"build": Checkpointed},
        {"build": frozen},
    ],
)
def test_other_loops_and_models(options):
    stays_split(case(**options))


def test_a_second_call_goes_on_from_the_first(workers):
    def twice(wrap):
        with oracle.seeded():
            _, *args = case(build=functools.partial(Net, 20_000, 16))()
            return [wrap(fit)(*args) for _ in range(2)], args

    actual = twice(in_workers(num_processes=workers, shard_embeddings=["table"]))
    oracle.assert_same(actual, twice(lambda function: function))


@pytest.mark.parametrize(("name", "bad"), [("table", -1), ("bag", ROWS + 2)])
def test_an_id_out_of_range_raises_and_keeps_the_training_so_far(name, bad):
    def train(model, optimizer, data):
        fit(model, optimizer, data)
        getattr(model, name)(torch.tensor([[0], [1], [2], [bad]]))

    results = []
    for function, error in [
        (train, (IndexError, RuntimeError)),
        (in_workers(train, shard_embeddings=True), IndexError),
    ]:
        with oracle.seeded(), pytest.raises(error):
            results.append(case()()[1:])
            function(*results[-1])
    oracle.assert_same(*results)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(3, ROWS)
        self.out.weight = self.table.weight

    def forward(self, ids):
        return self.out(self.table(ids).sum(1) + self.bag(ids)).mean(1, keepdim=True)


def same_ids_on_all(model, optimizer, data):
    model(data[0][0]).sum().backward()
    optimizer.step()


class TiedInForward(Net):
    def forward(self, ids):
        return super().forward(ids) + (self.bag(ids) @ self.table.weight.T).mean(1, keepdim=True)


@pytest.mark.filterwarnings("ignore::nano_accel.NanoAccelWarning")
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"build": Tied}, "it is tied to out"),
        ({"build": functools.partial(Net, max_norm=1.0), "function": same_ids_on_all}, "max_norm"),
        ({"optimizer": optim.Adafactor}, "Adafactor may need the whole tensor"),
    ],
)
def test_a_table_that_cannot_be_split_stays_whole(options, why):
    assert f"table stays whole, because {why}" in check(case(**options), warns=True)


def with_closure(model, optimizer, data):
    def closure():
        optimizer.zero_grad()
        F.mse_loss(model(data[0][0]), data[0][1]).backward()

    fit(model, optimizer, data)
    optimizer.step(closure)
    optimizer.step(closure)


def then(action):
    def train(model, optimizer, data):
        return fit(model, optimizer, data), action(model, data), fit(model, optimizer, data)

    return case(function=train)


def export_alone(model, optimizer):
    """The others have by then begun their backward."""
    loss = model(batches()[0][0]).sum()
    exported = is_main() and model.table.weight.detach().numpy().copy()
    loss.backward()
    return exported


def lend_data(model, data):
    other = torch.empty(0)
    other.data = model.table.weight.data
    return other.clone()


@pytest.mark.filterwarnings("ignore:bag was made whole")
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (case(build=TiedInForward), "reads its weight directly"),
        (case(function=with_closure), "closure"),
        (then(lambda m, _: m.table.weight.square().sum().backward()), "gradients on"),
        (then(lambda m, _: is_main() and m.table.weight.detach().numpy().copy()), "`numpy`"),
        (then(lambda m, d: torch.autograd.grad(m(d[0][0]).sum(), m.table.weight)), "`grad`"),
        (then(lambda m, d: fit(m, optim.Adafactor(m.parameters()), d)), "Adafactor"),
        (then(lambda m, _: setattr(m.table.weight, "data", torch.ones(ROWS, 3))), "replaced"),
        (case(before=export_alone), "`numpy`"),
        (then(lend_data), "another tensor's"),
    ],
)
def test_a_use_that_needs_the_whole_table_makes_it_whole(make, why):
    with pytest.warns(NanoAccelWarning, match=f"table was made whole, because .*{why}"):
        assert why in check(make, warns=True)


def test_worker_0_alone_may_load_the_best_weights_at_the_end(workers):
    def train(model, optimizer, data):
        best = copy.deepcopy(model.state_dict())
        fit(model, optimizer, data)
        if is_main():
            model.load_state_dict(best)

    with pytest.warns(NanoAccelWarning, match="only some workers changed it"):
        check(case(function=train), workers, warns=True)


def test_another_thread_gets_a_clear_error():
    def train(model):
        errors = []

        def read():
            try:
                model.table.weight.detach().clone()
            except NanoAccelError as error:
                errors.append(str(error))

        thread = threading.Thread(target=read)
        thread.start()
        thread.join()
        return errors

    (error,) = in_workers(train, shard_embeddings=True)(Net())
    assert "another thread" in error


class Either(Net):
    """Workers with different batches use different tables."""

    def forward(self, ids):
        return self.head(self.table(ids).sum(1) if ids[0, 0] % 2 else self.bag(ids))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("build", [Net, Either, functools.partial(Net, sparse=True)])
def test_a_loader_trains_on_the_mean_of_a_round_and_evaluation_is_not_padded(workers, build):
    def loop(model, optimizer, loader):
        for ids, targets in loader:
            optimizer.zero_grad()
            F.mse_loss(model(ids), targets).backward()
            clip_grad_norm_(model.head.parameters(), 9)
            optimizer.step()
        with torch.no_grad():
            count = sum(len(model(ids)) for ids, _ in loader)
        return nano_accel.all_reduce(count, "sum")

    with oracle.seeded():
        model = build()
        data = TensorDataset(torch.randint(ROWS, (28, 3)), torch.randn(28, 1))
    loader, expected = DataLoader(data, batch_size=4), copy.deepcopy(model)
    train = in_workers(loop, num_processes=workers, shard_embeddings=True)
    assert train(model, optim.Adagrad(model.parameters(), lr=0.1), loader) == 28
    assert "because" not in train.report.applied["shard_embeddings"]

    optimizer, every = optim.Adagrad(expected.parameters(), lr=0.1), list(loader)
    for start in range(0, len(every), workers):
        optimizer.zero_grad()
        losses = [F.mse_loss(expected(x), y) for x, y in every[start : start + workers]]
        torch.stack(losses).mean().backward()
        clip_grad_norm_(expected.head.parameters(), 9)
        optimizer.step()
    oracle.assert_same(model, expected)


def test_a_cast_model_comes_back_whole():
    stays_split(case(MOMENTUM), dtype=torch.float32, tolerance=1e-5, precision=64)


@pytest.mark.filterwarnings("ignore:This CPU has no native")
@pytest.mark.parametrize("precision", ["bf16", 16])
def test_autocast_and_loss_scaling(precision):
    fast = functools.partial(in_workers, precision=precision)
    expected, _ = oracle.outcome(case(optim.SGD), fast(), torch.float32)
    actual, train = oracle.outcome(case(optim.SGD), fast(shard_embeddings=True), torch.float32)
    oracle.assert_same(actual, expected, 1e-2)
    assert train.report.applied["shard_embeddings"].endswith("rows in a worker")


def test_names_choose_tables_and_a_wrong_one_is_an_error():
    assert "bag" not in stays_split(case(), shard_embeddings=["table"])
    with pytest.raises(nano_accel.ConfigError, match="Did you mean 'table'"):
        check(case(), shard_embeddings=["tabel"])
    assert check(case(), 1) == "there is only one process"


def test_one_worker_reads_alone_over_gloo():
    def save_alone(model, optimizer):
        return clip_grad_norm_(model.parameters(), 0.1), is_main() and copy.deepcopy(model.table)

    stays_split(case(before=save_alone), process_group_backend="gloo")
