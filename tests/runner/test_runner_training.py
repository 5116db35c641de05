import contextlib
import copy
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import nano_accel
from nano_accel import Runner
from nano_accel.passes import Pass
from nano_accel.runner import NonFiniteError
from tests.oracle import assert_same
from tests.runner import runs

CLIPS = {
    None: None,
    "max_gradient_norm": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1),
    "max_gradient_value": functools.partial(nn.utils.clip_grad_value_, clip_value=0.1),
}


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("clip", CLIPS)
def test_in_float64_it_equals_a_plain_loop(processes, clip):
    plain = runs.build(norm=True, generator=torch.Generator().manual_seed(5))
    losses, scores = runs.plain(plain, 3, CLIPS[clip], evaluates=True)
    expected = runs.state(plain), losses, scores, runs.random_numbers()

    run = runs.build(norm=True, generator=torch.Generator().manual_seed(5))
    runner = runs.runner(
        run, num_epochs=3, num_processes=processes, **({clip: 0.1} if clip else {})
    )
    history = runner.train_and_eval(run.loader, run.test_loader)
    scores = [metrics["loss"] for metrics in history.evaluations.values()]
    assert_same((runs.state(run), history.losses, scores, runs.random_numbers()), expected)
    assert list(history.evaluations) == [6, 12, 18]
    assert history.steps == list(range(1, 19))
    assert history.learning_rates[:3] == pytest.approx([0.02, 0.02, 0.018])
    assert runner.report.num_processes == processes
    assert run.model.training


@pytest.mark.parametrize("flags", [{}, {"num_processes": 2, "shard_embeddings": True}], ids=str)
@pytest.mark.parametrize("clip", ["max_gradient_norm", "max_gradient_value"])
def test_sparse_gradients_are_clipped_like_dense_ones(flags, clip):
    def train(sparse, **flags):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 3, sparse=sparse), nn.Linear(3, 1)).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        keys = {"num_epochs": 1, "progress": False, clip: 0.1, **flags}
        runner = Runner(model, optimizer, lambda model, ids: model(ids).square().sum(), **keys)
        runner.train(list(torch.randint(9, (3, 8))))
        return model.state_dict()

    assert_same(train(True, **flags), train(False))


@settings(max_examples=12)
@given(st.integers(1, 7), st.integers(2, 5), st.booleans())
def test_accumulation_equals_one_larger_batch(batch, group, has_length):
    large = runs.build(batch * group, dropout=0, noisy=False)
    expected, _ = runs.plain(large, 1)
    run = runs.build(batch, dropout=0, noisy=False)
    loader = run.loader if has_length else Stream(run.loader)
    runner = runs.runner(run, num_epochs=1, steps_per_epoch=99, grad_accum_steps=group)
    assert_same((runner.train(loader).losses, runs.state(run)), (expected, runs.state(large)))


@pytest.mark.parametrize("flags", [{}, {"split_batches": False, "auto_lr": False}])
@pytest.mark.parametrize("group", [2, 3])
def test_accumulation_in_workers_equals_one_larger_batch(flags, group):
    def make(batch):
        run = runs.build(dropout=0, noisy=False)
        run.loader = DataLoader(run.loader.dataset, batch)
        return run

    large = make(5 * group * (2 if flags else 1))
    expected, _ = runs.plain(large, 2)
    run = make(5)
    runner = runs.runner(run, num_epochs=2, grad_accum_steps=group, num_processes=2, **flags)
    assert_same((runner.train(run.loader).losses, runs.state(run)), (expected, runs.state(large)))


def test_a_short_group_weighs_gradients_that_share_memory_once():
    model = nn.ParameterList(torch.zeros(1, 2) for _ in range(2))

    def step(model, batch):
        return (batch @ (model[0].t() + model[1].t())).mean()

    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    Runner(model, optimizer, step, num_epochs=1, grad_accum_steps=2).train([torch.ones(4, 2)])
    assert [each.tolist() for each in model] == [[[-1, -1]]] * 2


def test_a_short_group_makes_no_whole_copy_of_a_split_table():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    keys = {"num_epochs": 1, "grad_accum_steps": 2, "num_processes": 2, "shard_embeddings": True}
    runner = Runner(model, optimizer, lambda model, ids: model(ids).mean(), **keys)
    runner.train([torch.arange(8)])
    assert runner.report.applied["shard_embeddings"].endswith("rows in a worker")


class CountAllReduces(Pass):
    name = "count_all_reduces"

    @contextlib.contextmanager
    def apply(self, job):
        with mock.patch.object(job.group, "all_reduce", wraps=job.group.all_reduce) as spy:
            yield
        job.report.applied[self.name] = str(spy.call_count)


def test_gradients_are_all_reduced_once_a_group():
    run = runs.build(2, noisy=False)
    keys = {"num_processes": 2, "passes": [CountAllReduces], "auto_lr": True}
    runner = runs.runner(run, num_epochs=1, grad_accum_steps=5, **keys)
    assert len(runner.train(run.loader).steps) == 2  # the last group is short
    assert runner.report.applied[CountAllReduces.name] == str(runner.global_step)


@pytest.mark.parametrize(
    "flags",
    [
        {"num_processes": "auto"},
        {"channels_last": True, "disable": "fused", "loss_scaling_factor": 8},
        {"num_processes": 2, "process_group_backend": "gloo", "timeout": 120},
    ],
    ids=str,
)
def test_other_flags_leave_the_result_as_it_is(tmp_path, flags):
    plain = runs.build()
    runs.plain(plain, 1)
    run = runs.build()
    runs.runner(run, num_epochs=1, model_dir=tmp_path, **flags).train(run.loader)
    assert_same(runs.state(run), runs.state(plain))


def test_whole_batches_equal_the_decorator():
    flags = {"num_processes": 2, "auto_lr": True}
    decorated = runs.build(5)
    nano_accel.accelerate(runs.plain, **flags)(decorated, 3)
    run = runs.build(5)
    runs.runner(run, num_epochs=3, **flags).train(run.loader)
    assert_same(runs.state(run), runs.state(decorated), 0)


@pytest.mark.parametrize("batch", [1, 5, 16, 64])
@pytest.mark.parametrize("flags", [{}, {"num_processes": 2}, {"num_processes": 2, "auto_lr": True}])
@pytest.mark.parametrize("limit", [None, 3])
def test_evaluation_counts_each_sample_once(batch, flags, limit):
    run = runs.build(noisy=False)
    data = run.loader.dataset
    expected = runs.step(copy.deepcopy(run.model).eval(), data[: limit and limit * batch])
    metrics = runs.runner(run, eval_steps=limit, **flags).evaluate(DataLoader(data, batch))
    assert metrics == pytest.approx({k: v.item() for k, v in expected.items()}, abs=1e-12)


def test_samples_are_counted_in_any_kind_of_batch():
    def mean(batches, step):
        return Runner(nn.Linear(1, 1), None, step, progress=False).evaluate(batches)["loss"]

    named = [{"id": 7, "x": torch.ones(7)}, {"id": 8, "x": torch.zeros(1)}]
    assert mean(named, lambda model, batch: batch["x"].mean()) == 7 / 8
    assert mean([["a"] * 3, ["bbbbb"]], lambda model, batch: len(batch[0])) == 2
    across = [torch.ones(9, 3), torch.zeros(9, 1)]
    assert mean(across, lambda m, x: {"loss": x.mean(), "num_samples": x.size(1)}) == 3 / 4


@pytest.mark.parametrize(
    "keys, first, second",
    [({"num_steps": 4}, 4, 4), ({"max_steps": 8}, 8, 0), ({"num_epochs": 2}, 12, 0)]
    + [({"num_epochs": 3, "steps_per_epoch": 2}, 6, 0)],
)
def test_only_num_steps_runs_more_in_a_second_call(keys, first, second):
    run = runs.build()
    runner = runs.runner(run, **keys)
    assert [len(runner.train(run.loader).losses) for _ in range(2)] == [first, second]
    assert runner.global_step == first + second


@pytest.mark.parametrize("processes", [1, 2])
def test_several_calls_equal_one(processes):
    whole = runs.build()
    runs.runner(whole, num_steps=12, num_processes=processes).train(whole.loader)
    run = runs.build()
    runner = runs.runner(run, num_steps=4, num_processes=processes)
    for _ in range(3):
        runner.train(run.loader)
    assert_same(runs.state(run), runs.state(whole), 0)


def test_an_endless_iterator_is_read_on_across_epochs_and_calls():
    seen = []

    def step(model, number):
        seen.append(number)
        return model[0].weight.sum()

    runner, numbers = (
        runs.runner(runs.build(), step, num_steps=5, steps_per_epoch=2),
        itertools.count(),
    )
    runner.train(numbers)
    runner.train(numbers)
    assert seen == list(range(10))


def test_evaluation_follows_its_frequency_and_ends_the_run():
    run = runs.build()
    history = runs.runner(run, max_steps=10, eval_frequency=4).train_and_eval(
        run.loader, run.loader
    )
    assert list(history.evaluations) == [4, 8, 10]


def test_a_plateau_scheduler_follows_the_evaluation_loss():
    run = runs.build()
    run.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer, "max", patience=0)
    history = runs.runner(run, num_epochs=3).train_and_eval(run.loader, run.test_loader)
    assert run.scheduler.last_epoch == 3
    assert run.scheduler.best == max(each["loss"] for each in history.evaluations.values())


def test_lbfgs_gets_its_closure():
    def make():
        run = runs.build(23, dropout=0, noisy=False)
        return run, torch.optim.LBFGS(run.model.parameters(), max_iter=3)

    plain, optimizer = make()
    for batch in plain.loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = runs.step(plain.model, batch)["loss"]
            loss.backward()
            return loss

        optimizer.step(closure)
    run, searching = make()
    Runner(run.model, searching, runs.step, num_epochs=1, progress=False).train(run.loader)
    assert_same(run.model.state_dict(), plain.model.state_dict())


def poisoned(model, batch):
    x, y, poison = batch
    return F.cross_entropy(model(x), y) * poison.max()


def with_poison(run, poisons):
    x, y = run.test_loader.dataset[:4]
    return DataLoader([(x, y, torch.full((4,), float(p))) for p in poisons], batch_size=None)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "keys", [{}, {"loss_scaling_factor": "dynamic"}, {"num_processes": 2, "split_batches": False}]
)
def test_a_loss_that_is_not_finite_stops_the_run_before_its_step(tmp_path, value, keys):
    run, each = runs.build(), keys.get("num_processes", 1)
    loader = with_poison(run, [1] * (3 * each - 1) + [value] + [1] * 4)
    runner = runs.runner(
        run, poisoned, num_epochs=1, model_dir=tmp_path, checkpoint_steps=1, **keys
    )
    with pytest.raises(NonFiniteError, match=f"loss is {value} at step 3"):
        runner.train(loader)
    assert runs.saved_steps(tmp_path) == [1, 2]
    assert len(runner.history.losses) == 2
    assert_same(torch.load(tmp_path / "checkpoint_2.pt")["model"], run.model.state_dict(), 0)


def test_weights_that_a_gradient_has_ruined_are_not_saved(tmp_path):
    def step(model, batch):
        return runs.step(model, batch)["loss"] + (model[0].weight * 0).sum().sqrt()

    run = runs.build()
    with pytest.raises(NonFiniteError, match="0.weight is NaN or infinite after step 1"):
        runs.runner(run, step, max_steps=1, model_dir=tmp_path).train(run.loader)
    assert runs.saved_steps(tmp_path) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("processes", [1, 2])
def test_an_overflow_skips_the_step_and_halves_a_dynamic_scale(tmp_path, processes):
    run = runs.build(dtype=torch.float32)
    keys = {"loss_scaling_factor": "dynamic", "model_dir": tmp_path, "num_processes": processes}
    runs.runner(run, poisoned, num_epochs=1, **keys).train(with_poison(run, [1e36, 1, 1]))
    assert [int(state["step"]) for state in run.optimizer.state.values()] == [2] * 4
    scaler = torch.load(tmp_path / "checkpoint_3.pt")["scaler"]
    assert (scaler["scale"], scaler["growth_interval"]) == (2**14, 2000)


def test_a_fixed_scale_changes_nothing_until_it_overflows():
    plain = runs.build()
    runs.plain(plain, 1, CLIPS["max_gradient_norm"])
    run = runs.build()
    runs.runner(run, num_epochs=1, loss_scaling_factor=128, max_gradient_norm=0.1).train(run.loader)
    assert_same(runs.state(run), runs.state(plain))
    run = runs.build(dtype=torch.float32)
    with pytest.raises(NonFiniteError, match="overflow at step 2"):
        runner = runs.runner(run, poisoned, num_epochs=1, loss_scaling_factor=2**15)
        runner.train(with_poison(run, [1, 1e36]))


@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_float16_is_scaled_once():
    run = runs.build(dtype=torch.float32)
    runs.runner(run, num_epochs=1, precision=16, loss_scaling_factor=1024).train(run.loader)
    assert [int(state["step"]) for state in run.optimizer.state.values()] == [6] * 4


class Recorder:
    def __init__(self):
        self.events = []

    def __dir__(self):
        return ["on_train_start"]

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda run: self.events.append(f"{name[3:]} {run.global_step}")


@pytest.mark.parametrize("processes", [1, 2])
def test_hooks_fire_in_order(tmp_path, processes):
    run, hook = runs.build(8), Recorder()
    keys = {"grad_accum_steps": 2, "eval_steps": 1, "num_processes": processes}
    runner = runs.runner(run, num_epochs=1, model_dir=tmp_path, hooks=[hook], **keys)
    runner.train_and_eval(run.loader, run.test_loader)
    assert ", ".join(hook.events) == (
        "train_start 0, train_epoch_start 0, train_batch_start 0, train_batch_end 0, "
        "train_batch_start 0, train_batch_end 1, train_batch_start 1, train_batch_end 2, "
        "train_epoch_end 2, eval_start 2, eval_epoch_start 2, eval_batch_start 2, "
        "eval_batch_end 2, eval_epoch_end 2, eval_end 2, checkpoint_saved 2, train_end 2"
    )


@pytest.mark.parametrize("flags", [{}, {"auto_lr": True}])
def test_one_worker_can_stop_them_all(tmp_path, flags):
    class Last:
        def on_train_batch_end(self, run):
            if nano_accel.rank() == nano_accel.world_size() - 1 and run.global_step == 3:
                run.stop()

    run = runs.build(5)
    keys = {"num_processes": 2, "model_dir": tmp_path, **flags}
    assert runs.runner(run, max_steps=50, hooks=Last(), **keys).train(run.loader).steps == [1, 2, 3]
    assert runs.saved_steps(tmp_path) == [3]


def test_evaluation_leaves_each_layer_in_its_mode():
    run = runs.build(norm=True)
    run.model[1].eval()
    runs.runner(run).evaluate(run.test_loader)
    assert [layer.training for layer in run.model] == [True, False, True, True, True]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_split_tables_gradient_is_unscaled_and_checked(sparse):
    def weights(**keys):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(40, 4, sparse=sparse), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        runner = Runner(model, optimizer, weighted, num_epochs=1, progress=False, **keys)
        runner.train([(torch.arange(0, 40, 5), torch.tensor(each)) for each in factors])
        return model.state_dict()

    def weighted(model, batch):
        return model(batch[0]).square().mean() * batch[1]

    factors = [1.0, 1.0]
    expected = weights()
    factors = [1.0, 1e36, 1.0]
    scaled = weights(loss_scaling_factor="dynamic", num_processes=2, shard_embeddings=["0"])
    assert_same(scaled, expected, 1e-5)
