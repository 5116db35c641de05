"""After a call in workers, the caller's objects are as the plain call would leave them."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import gc
import io
import random
import threading
import typing
import weakref
from random import shuffle

import numpy as np
import psutil
import pytest
import torch
from every_worker import in_workers, own
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

import nano_accel
from nano_accel import NanoAccelWarning, TransferError

best = 0.0
history = []


class Counting(nn.Module):
    calls_of_all = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x)


def make():
    torch.manual_seed(0)
    model = Counting().double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    data = TensorDataset(torch.randn(24, 4).double(), torch.randn(24, 1).double())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return model, optimizer, scheduler, list(DataLoader(data, 6))


def epoch(model, optimizer, scheduler, batches):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(own(x)), own(y))
        loss.backward()
        optimizer.step()
    scheduler.step()
    return nano_accel.all_reduce(loss.item())


def state_of(model, optimizer, scheduler, batches):
    gradients = [p.grad for p in model.parameters()]
    moments = optimizer.state_dict()["state"]
    return model.state_dict(), gradients, moments, scheduler.get_last_lr(), model.calls


@pytest.mark.filterwarnings("error")
def test_one_call_an_epoch_trains_as_plain_and_plain_training_can_go_on():
    plain = make()
    expected = [epoch(*plain) for _ in range(4)]
    ours = make()
    parameters = list(ours[0].parameters())
    losses = [in_workers(epoch)(*ours) for _ in range(3)] + [epoch(*ours)]
    assert losses == pytest.approx(expected, abs=1e-12)
    torch.testing.assert_close(state_of(*ours), state_of(*plain), atol=1e-12, rtol=0)
    assert list(map(id, ours[0].parameters())) == list(map(id, parameters))


def test_the_report_names_the_exchange_and_each_workers_cores():
    train = in_workers(epoch)
    train(*make())
    assert (train.report.exchange, train.report.num_processes) == ("shared memory", 2)
    assert len(train.report.cores) == 2 and train.report.applied


def test_returned_arguments_and_classes_are_the_callers_own():
    class Local(nn.Linear):
        def extra(self):
            return 1

    model, extra = Local(2, 2), Local.extra
    same, twin, weight = in_workers(lambda m: (m, copy.deepcopy(m), m.weight))(model)
    assert same is model and weight is model.weight
    assert type(twin) is Local and twin is not model and Local.extra is extra
    assert type(twin.weight) is nn.Parameter and twin.weight.is_leaf and twin.weight.requires_grad


def test_globals_closures_and_class_attributes_are_sent_and_written_back():
    global best
    best, Counting.calls_of_all, count = 0.5, 10, 0
    history[:] = ["before"]

    def bump():
        nonlocal count
        count += 1

    @in_workers
    def train():
        global best
        best += 0.25
        history.append(count)
        Counting.calls_of_all += 1
        bump()
        return count

    assert [train(), train()] == [1, 2]
    assert (best, history, Counting.calls_of_all, count) == (1.0, ["before", 0, 1], 12, 2)


def test_containers_and_instances_of_every_usual_kind_change_in_place():
    class Phase(enum.Enum):
        TRAIN, TEST = 1, 2

    @dataclasses.dataclass(slots=True)
    class Meter:
        total: float = 0.0
        phase: Phase = Phase.TRAIN

    @in_workers
    def change(counts, window, seen, lists, meter, buffer):
        counts.update("aab")
        window.extend(range(5))
        seen.add(3)
        lists["loss"].append(1.5)
        meter.total, meter.phase = 2.0, Phase.TEST
        buffer.write(b"data")
        return Meter(3.0)

    counts, window, seen = collections.Counter("a"), collections.deque(maxlen=2), {1}
    lists, meter, buffer = collections.defaultdict(list), Meter(), io.BytesIO()
    assert change(counts, window, seen, lists, meter, buffer) == Meter(3.0)
    assert (counts, list(window), seen) == ({"a": 3, "b": 1}, [3, 4], {1, 3})
    assert (lists, meter, buffer.getvalue()) == ({"loss": [1.5]}, Meter(2.0, Phase.TEST), b"data")


def test_number_arrays_and_object_arrays_change_in_place():
    def change(numbers, objects):
        numbers.append(1)
        objects[0] = [5, 6]

    numbers, objects = array.array("i"), np.array([1, None])
    in_workers(change)(numbers, objects)
    assert (numbers.tolist(), objects.tolist()) == ([1], [[5, 6], None])


def test_local_named_tuples_and_autograd_functions_work():
    class Result(typing.NamedTuple):
        gradient: float

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    @in_workers
    def differentiate():
        x = torch.ones(1, requires_grad=True)
        Reversed.apply(x).backward()
        return Result(x.grad.item())

    assert differentiate() == differentiate() == (-1,) and type(differentiate()) is Result


def test_a_loader_with_persistent_processes_works_and_says_what_differs():
    def read(loader):
        with nano_accel.local():
            return len(list(loader)), [child.pid for child in psutil.Process().children()]

    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    list(loader)
    with pytest.warns(NanoAccelWarning, match="persistent processes of argument 'loader'"):
        count, processes = in_workers(read)(loader)
    assert count == 2 and processes and not any(map(psutil.pid_exists, processes))


def test_state_that_an_object_pickles_as_a_copy_is_written_back():
    class Log:
        def __init__(self):
            self.lines = collections.deque()

        def __getstate__(self):
            return {"lines": list(self.lines)}

        def __setstate__(self, state):
            self.lines = collections.deque(state["lines"])

    log = Log()
    in_workers(lambda log: log.lines.append("new"))(log)
    assert list(log.lines) == ["new"]


def test_state_that_an_object_unpickles_as_a_copy_is_written_back():
    class Tags:
        def __init__(self):
            self.tags = {}

        def __getstate__(self):
            return {"tags": self.tags}

        def __setstate__(self, state):
            self.tags = dict(state["tags"])

    tags = Tags()
    in_workers(lambda tags: tags.tags.update(best=3))(tags)
    assert tags.tags == {"best": 3}


@pytest.mark.filterwarnings("error")
def test_a_cache_that_an_object_leaves_out_of_its_pickle_is_not_missed():
    class Index:
        def __init__(self):
            self.cache, self.reads = {}, 0

        def __reduce__(self):
            return Index, (), {"reads": self.reads}

    def read(index):
        index.cache["engine"], index.reads = threading.Lock(), 1

    in_workers(read)(index := Index())
    assert vars(index) == {"cache": {}, "reads": 1}


def test_a_dict_that_is_its_own_attributes_stays_so():
    class Options(dict):
        def __init__(self, **values):
            super().__init__(values)
            self.__dict__ = self

    def change(options):
        options["rate"] = 2
        options.epochs = options.rate + 1

    options = Options(rate=1)
    in_workers(change)(options)
    assert options == {"rate": 2, "epochs": 3}


def test_every_random_generator_continues_as_after_the_plain_call():
    def draw(generators):
        order = list(range(9))
        shuffle(order)
        given = torch.rand(1, generator=generators[0]).item(), generators[1].random()
        return order, torch.rand(1).item(), np.random.rand(), given, generators[2].random()

    def run(first):
        torch.manual_seed(1), random.seed(2), np.random.seed(3)
        generators = torch.Generator().manual_seed(4), np.random.default_rng(5), random.Random(6)
        return first(generators), draw(generators)

    assert run(in_workers(draw)) == run(draw)


@pytest.mark.parametrize("length", [16, 1 << 20], ids=["copied", "mapped"])
def test_memory_shared_by_tensors_and_arrays_stays_shared(length):
    @in_workers
    def write(array, tail, backwards):
        tail.data[-1] = 7  # no version counter sees either write
        array[0] = 5
        return float(backwards[0]), float(backwards[-1]), array[:2], tail[-2:]

    array = np.zeros(length, np.float32)
    last, first, head, end = write(array, torch.from_numpy(array)[length // 2 :], array[::-1])
    assert (last, first, array[0], array[-1], array.sum()) == (7, 5, 5, 7, 12)
    array[1], array[-2] = 1, 2
    assert (head.tolist(), end.tolist()) == ([5, 1], [2, 7])


def test_a_later_call_notices_data_that_changed_behind_the_version_counter():
    data, total = torch.zeros(20 << 20), in_workers(lambda data: data.sum().item())
    assert total(data) == 0
    data.numpy()[-5] = 3
    assert total(data) == 3


def test_a_read_only_memory_map_is_opened_again_and_not_copied(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(10_000))
    part = np.load(tmp_path / "data.npy", mmap_mode="r")[5000::2]

    @in_workers
    def read(part):
        with open("/proc/self/maps") as maps:
            return part[:2].tolist(), type(part), "data.npy" in maps.read()

    assert read(part) == ([5000, 5002], np.memmap, True)


def test_tied_weights_and_views_between_parameters_survive():
    flat = torch.zeros(8)
    model = nn.ParameterDict({"a": flat[:6], "b": flat[4:]})
    model["c"] = model["a"]

    @in_workers
    def change(model):
        model["a"].data += 1
        return model["b"].tolist(), model["c"] is model["a"]

    assert change(model) == ([1, 1, 0, 0], True)
    assert flat.tolist() == [1] * 6 + [0] * 2 and model["c"] is model["a"]


def test_gradients_and_hooks_go_both_ways():
    weight, steps = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.tensor([100.0])
    weight.register_hook(lambda gradient: gradient * 2)
    optimizer = torch.optim.SGD([weight], lr=0)
    optimizer.register_step_post_hook(lambda *_: steps.append("step"))

    @in_workers
    def step(optimizer):
        weight.sum().backward()
        optimizer.step()
        return weight.register_post_accumulate_grad_hook(lambda _: steps.append("accumulated"))

    handle = step(optimizer)
    assert weight.grad.item() == 102
    weight.sum().backward()
    handle.remove()
    weight.sum().backward()
    assert steps == ["step", "accumulated"]


@pytest.mark.filterwarnings("ignore::nano_accel.NanoAccelWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LazyLinear(2),
        lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
        lambda: nn.LSTM(3, 2, batch_first=True),
    ],
    ids=["lazy", "parametrized", "hooked", "recurrent"],
)
def test_modules_that_pickle_badly_train_as_plain(build):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # this patches how modules unpickle

    def step(model):
        model(torch.ones(4, 2, 3))[0].sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def run(function):
        torch.manual_seed(0)
        model = build()
        function(model), function(model)
        return type(model).__name__, (model.state_dict(), model(torch.ones(4, 2, 3))[0])

    (kind, ours), (plain_kind, plain) = run(in_workers(step)), run(step)
    assert kind == plain_kind
    torch.testing.assert_close(ours, plain)


def test_tensors_that_are_resized_converted_or_sparse_come_back():
    @in_workers
    def change(small, model, sparse):
        small.resize_(100).fill_(2)
        model.double()
        sparse.mul_(3)

    small, model, sparse = torch.zeros(2), nn.Linear(2, 2), torch.eye(2).to_sparse()
    model(torch.ones(2)).sum().backward()
    change(small, model, sparse)
    assert (small.sum(), sparse.to_dense().sum()) == (200, 6)
    assert model.weight.dtype == model.weight.grad.dtype == torch.float64


def test_a_graph_from_before_the_call_notices_that_its_weights_changed():
    weight = nn.Parameter(torch.ones(1))
    stale = weight * weight
    in_workers(torch.no_grad()(lambda: weight.add_(1)))()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_backward_into_the_callers_graph_is_an_error_and_not_a_lost_gradient():
    features = nn.Parameter(torch.ones(2)) * 2
    with pytest.raises(TransferError, match="graph can't be sent"):
        in_workers(lambda features: features.sum().backward())(features)


@in_workers
def countdown(steps):
    return [nano_accel.world_size(), *countdown(steps - 1)] if steps else []


def test_a_function_may_name_accelerated_functions_itself_included():
    assert countdown(2) == [2, 2]


def test_cached_functions_and_properties_travel():
    @functools.cache
    def double(x):
        return 2 * x

    class Lazy:
        @functools.cached_property
        def value(self):
            return double(4)

    lazy = Lazy()
    assert in_workers(lambda: lazy.value)() == 8 and vars(lazy) == {"value": 8}


def test_the_learning_rate_warm_up_counts_on_across_calls():
    @in_workers(auto_lr=True)
    def step(model, optimizer, loader):
        for x in loader:
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()

    model = nn.Linear(1, 1, bias=False).double()
    start, optimizer = model.weight.item(), torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(3):
        step(model, optimizer, DataLoader(torch.ones(2, 1).double()))
    assert start - model.weight.item() == pytest.approx(1 + 1.001 + 1.002, abs=1e-9)


def test_an_open_file_is_refused_by_its_path_before_any_work(tmp_path):
    @in_workers
    def train(config):
        (tmp_path / "started").touch()

    with open(tmp_path / "log", "w") as log, pytest.raises(TransferError) as caught:
        train({"rate": 1, "log": log})
    assert str(caught.value) == (
        "argument 'config'['log'] is an open file, which can't be sent to a worker.\n"
        "Open it inside the function, or pass its path."
    )
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("value", "words"),
    [(threading.Lock(), "a lock"), (iter([1]), "an iterator"), ((x for x in [1]), "an iterator")],
)
def test_other_unsendable_objects_are_named(value, words):
    with pytest.raises(TransferError, match=f"closure variable 'value' is {words}"):
        in_workers(lambda: value)()


def test_nesting_that_is_too_deep_is_refused_and_a_cycle_is_not():
    deep, cycle = [], []
    for _ in range(20_000):
        deep = [deep]
    cycle.append(cycle)
    identity = in_workers(lambda value: value)
    with pytest.raises(TransferError, match="argument 'value' is nested too deeply"):
        identity(deep)
    assert identity(cycle) is cycle


def test_an_unsendable_return_value_is_named_and_the_training_is_kept():
    @in_workers
    def train(log):
        log.append("trained")
        return {"lock": threading.Lock()}

    log = []
    with pytest.raises(TransferError, match=r"the return value\['lock'\] is a lock"):
        train(log)
    assert log == ["trained"]


def test_an_unsendable_change_is_named_and_the_others_are_kept():
    @in_workers
    def train(model):
        model.lock, model.calls = threading.Lock(), 5

    model = Counting()
    with pytest.warns(NanoAccelWarning, match="argument 'model'.lock"):
        train(model)
    assert model.calls == 5 and not hasattr(model, "lock")


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_tensor_that_comes_back_can_be_freed():
    returned = weakref.ref(in_workers(lambda x: x * 2)(torch.eye(2).to_sparse()))
    gc.collect()
    assert returned() is None
