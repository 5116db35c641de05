import os
import random
import shutil
import signal
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from nano_accel import ConfigError, NanoAccelWarning, Runner, checkpoint, is_main
from nano_accel.checkpoint import CheckpointError
from tests.oracle import assert_same
from tests.runner import runs

pytestmark = pytest.mark.filterwarnings(
    "error::nano_accel.NanoAccelWarning", "ignore:This CPU has no native"
)


def train(make=runs.build, seed=0, **keys):
    run = make(seed=seed)
    history = runs.runner(run, **keys).train_and_eval(run.loader, run.test_loader)
    return run, history


def assert_resumes(folder, stops, make=runs.build, **keys):
    """Each later start has another seed, so whatever it gets right came from the checkpoint."""
    keys = {"max_steps": 14, **keys}
    whole, history = train(make, **keys)
    expected = runs.state(whole), history.losses, runs.random_numbers()
    losses = []
    for seed, stop in enumerate([*stops, 99]):
        run, part = train(make, seed, model_dir=folder, hooks=runs.StopAt(stop), **keys)
        losses += part.losses
    assert_same((runs.state(run), losses, runs.random_numbers()), expected, 0)


@settings(max_examples=8)
@given(st.sets(st.integers(1, 13), max_size=3), st.integers(1, 4), st.sampled_from([None, 2, 5]))
def test_resuming_is_exact_from_any_step(tmp_path_factory, stops, group, cap):
    keys = {"grad_accum_steps": group, "steps_per_epoch": cap}
    assert_resumes(tmp_path_factory.mktemp("run"), sorted(stops), **keys)


def single(**keys):
    return runs.build(5, dtype=torch.float32, norm=True, **keys)


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": 64},
        {"precision": "bf16"},
        {"precision": 16},
        {"precision": 16, "loss_scaling_factor": "dynamic"},
        {"precision": "auto"},
        {"sparsity": runs.RIGL},
        {"sparsity": {**runs.RIGL, "algorithm": "set"}},
        {"num_processes": 2, "sparsity": runs.RIGL, "grad_accum_steps": 2},
        {"num_processes": 2, "grad_accum_steps": 2},
        {"num_processes": 2, "exact_random": False},
        {"num_processes": 2, "auto_lr": True},
        {"num_processes": 2, "auto_lr": True, "grad_accum_steps": 2},
        {"num_processes": 2, "auto_lr": True, "sync_batchnorm": False},
    ],
    ids=str,
)
def test_resuming_is_exact_with_flags(tmp_path, flags):
    assert_resumes(tmp_path, [2, 3, 7], single, **flags)


class Buffered(IterableDataset):
    def __init__(self, data, generator):
        self.data, self.generator = data, generator

    def __iter__(self):
        waiting = []
        for sample in self.data:
            waiting.append(sample)
            if len(waiting) > 4:
                yield waiting.pop(self.generator.randrange(5))


def own_generator(seed):
    return runs.build(seed=seed, generator=torch.Generator().manual_seed(seed))


def loading_processes(seed):
    return runs.build(seed=seed, num_workers=1)


def persistent_processes(seed):
    return runs.build(seed=seed, noisy=False, num_workers=1, persistent_workers=True)


def stream(seed):
    run = runs.build(seed=seed)
    run.loader = DataLoader(Buffered(run.test_loader.dataset, random.Random(seed)), 4)
    return run


def generator(seed):
    run = runs.build(seed=seed)
    run.loader = (run.test_loader.dataset[start : start + 4] for start in range(20))
    return run


def distributed(seed):
    run = runs.build(seed=seed)
    data = run.loader.dataset
    run.loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0))
    return run


@pytest.mark.parametrize(
    "make, processes",
    [(own_generator, 1), (own_generator, 2), (loading_processes, 1), (persistent_processes, 1)]
    + [(stream, 1), (stream, 2), (generator, 1), (distributed, 2)],
)
def test_resuming_is_exact_with_any_loader(tmp_path, make, processes):
    assert_resumes(tmp_path, [2, 5, 8], make, num_processes=processes)


def test_a_stream_that_may_not_resume_exactly_is_named(tmp_path):
    def make(seed):
        run = runs.build(seed=seed)
        run.loader = DataLoader(Buffered(runs.Noisy(run.test_loader.dataset), random), 4)
        return run

    train(make, max_steps=3, model_dir=tmp_path)
    with pytest.warns(NanoAccelWarning, match="generator of its own"):
        train(make, max_steps=4, model_dir=tmp_path)


def test_another_loader_starts_the_epoch_again(tmp_path):
    train(max_steps=3, model_dir=tmp_path)
    with pytest.warns(NanoAccelWarning, match="epoch 1 starts again"):
        _, history = train(lambda seed: runs.build(12), num_epochs=1, model_dir=tmp_path)
    assert history.steps == [4, 5]


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_another_process_count_resumes(tmp_path, counts):
    whole, _ = train(max_steps=10, sparsity=runs.RIGL)
    for steps, count in zip((4, 10), counts, strict=True):
        keys = {"max_steps": steps, "num_processes": count, "sparsity": runs.RIGL}
        run, _ = train(seed=steps - 4, model_dir=tmp_path, **keys)
    assert_same(runs.state(run), runs.state(whole))


@pytest.mark.parametrize("counts", [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("keys", [{}, {"max_gradient_norm": 0.1, "grad_accum_steps": 2}], ids=str)
def test_sharded_embeddings_resume_with_another_count(tmp_path, counts, keys):
    def make(seed):
        run = runs.build(seed=seed)
        run.model = nn.Sequential(nn.Embedding(11, 4), nn.Flatten(), nn.Linear(8, 3)).double()
        run.optimizer = torch.optim.Adam(run.model.parameters(), lr=0.05)
        run.scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 3)
        data = TensorDataset(torch.arange(46).view(23, 2) % 11, torch.arange(23) % 3)
        run.loader = run.test_loader = DataLoader(data, 4, shuffle=True)
        return run

    whole, _ = train(make, max_steps=10, **keys)
    for steps, count in zip((4, 10), counts, strict=True):
        flags = {"num_processes": count, "shard_embeddings": ["0"] if count > 1 else False}
        run, _ = train(make, steps - 4, max_steps=steps, model_dir=tmp_path, **flags, **keys)
    assert_same(runs.state(run), runs.state(whole))


def test_the_newest_checkpoints_are_kept_and_hold_the_documented_keys(tmp_path):
    run, _ = train(max_steps=11, model_dir=tmp_path, checkpoint_steps=2, keep_checkpoints=3)
    assert runs.saved_steps(tmp_path) == [8, 10, 11]
    contents = torch.load(tmp_path / "checkpoint_11.pt", weights_only=True)
    assert contents.keys() >= {"optimizer", "scheduler", "scaler", "sparsity", "random"}
    assert (contents["format_version"], contents["global_step"]) == (1, 11)
    assert (contents["loader"]["epoch"], contents["loader"]["batches"]) == (1, 5)
    runs.build().model.load_state_dict(contents["model"])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(tmp_path, processes):
    keys = {"max_steps": 8, "checkpoint_steps": 3, "keep_checkpoints": 2, "model_dir": tmp_path}
    whole, _ = train(num_processes=processes, **keys)
    newest = tmp_path / "checkpoint_8.pt"
    newest.write_bytes(damaged := newest.read_bytes()[:1000])
    with pytest.warns(NanoAccelWarning, match="checkpoint_8.pt is damaged"):
        run, history = train(seed=1, num_processes=processes, **keys)
    assert history.steps == [7, 8]
    assert_same(runs.state(run), runs.state(whole), 0)
    assert (tmp_path / "checkpoint_8.pt.damaged").read_bytes() == damaged


def test_a_newer_format_or_another_model_is_an_error(tmp_path):
    train(max_steps=2, checkpoint_steps=1, model_dir=tmp_path)
    with pytest.raises(CheckpointError, match="does not match this model"):
        train(lambda seed: runs.build(norm=True), max_steps=3, model_dir=tmp_path)
    torch.save({"format_version": 2}, tmp_path / "checkpoint_3.pt")
    with pytest.raises(CheckpointError, match="format_version 2"):
        train(max_steps=4, model_dir=tmp_path)


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"state_dict": state}])
def test_a_pretrained_file_gives_weights_only_and_only_once(tmp_path, wrap):
    weights = runs.build(seed=7).model.state_dict()
    torch.save(wrap(weights), tmp_path / "plain.pt")
    plain = runs.build()
    plain.model.load_state_dict(weights)
    runs.plain(plain, 1)
    keys = {"checkpoint_path": tmp_path / "plain.pt", "is_pretrained_checkpoint": True}
    for steps in (2, 6):
        run, history = train(max_steps=steps, model_dir=tmp_path / "run", **keys)
    assert history.steps == [3, 4, 5, 6]
    assert_same(runs.state(run), runs.state(plain))


def test_going_back_to_a_checkpoint_sets_later_ones_aside(tmp_path):
    keys = {"model_dir": tmp_path, "checkpoint_steps": 2}
    train(max_steps=6, **keys)
    with pytest.warns(NanoAccelWarning, match="moved to"):
        _, history = train(max_steps=3, checkpoint_path=tmp_path / "checkpoint_2.pt", **keys)
    assert history.steps == [3]
    with pytest.warns(NanoAccelWarning, match="moved to"):
        train(max_steps=1, autoload_last_checkpoint=False, **keys)
    folders = tmp_path, tmp_path / "earlier_run", tmp_path / "earlier_run_2"
    assert list(map(runs.saved_steps, folders)) == [[1], [4, 6], [2, 3]]


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_sparse_checkpoint_gives_a_dense_run_its_zeros(tmp_path, pretrained):
    sparse, _ = train(max_steps=3, sparsity=0.5, model_dir=tmp_path)
    path = tmp_path / "checkpoint_3.pt"
    assert "0.weight_mask" in torch.load(path)["model"]

    class Check:
        def on_train_start(self, run):
            assert torch.equal(run.model[0].weight, sparse.model[0].weight)
            assert (run.model[0].weight == 0).sum() == 24

    keys = {"checkpoint_path": path, "is_pretrained_checkpoint": pretrained}
    run, _ = train(num_steps=2, hooks=Check(), **keys)
    assert not any("mask" in key for key in run.model.state_dict())
    assert run.model[0].weight.all()


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_dense_checkpoint_is_pruned_by_its_own_magnitudes(tmp_path, pretrained):
    dense, _ = train(max_steps=3, model_dir=tmp_path)
    keys = {"checkpoint_path": tmp_path / "checkpoint_3.pt", "is_pretrained_checkpoint": pretrained}
    run, _ = train(seed=1, num_steps=2, sparsity={"sparsity": 0.5, "init_method": "topk"}, **keys)
    sizes = dense.model[0].weight.abs()
    assert torch.equal(run.model[0].weight != 0, sizes > sizes.median())


@pytest.mark.parametrize("flags", [{}, {"sparsity": runs.RIGL}], ids=str)
def test_evaluate_takes_the_newest_weights_or_a_named_file(tmp_path, flags):
    trained, history = train(max_steps=4, checkpoint_steps=2, model_dir=tmp_path, **flags)
    shutil.copy(tmp_path / "checkpoint_4.pt", tmp_path / "best.pt")
    torch.save(trained.model.state_dict(), tmp_path / "plain.pt")
    for keys, step in [
        ({"model_dir": tmp_path}, 4),
        ({"checkpoint_path": tmp_path / "best.pt"}, 4),
        ({"checkpoint_path": tmp_path / "plain.pt"}, 0),
    ]:
        run = runs.build(seed=1)
        runner = Runner(run.model, None, runs.step, progress=False, **keys, **flags)
        assert runner.evaluate(run.test_loader) == history.evaluations[4]
        assert runner.global_step == step


def test_evaluate_says_when_it_found_no_checkpoint(tmp_path, capsys):
    run = runs.build()
    Runner(run.model, None, runs.step, model_dir=tmp_path / "typo").evaluate(run.test_loader)
    assert f"There is no checkpoint in {tmp_path / 'typo'}" in capsys.readouterr().out


def test_a_checkpoint_from_a_users_loop_starts_a_run(tmp_path):
    plain = runs.build()
    runs.plain(plain, 1)
    checkpoint.save(tmp_path / "own.pt", **vars(plain), global_step=6)
    runs.plain(plain, 1)
    run, history = train(seed=1, max_steps=12, checkpoint_path=tmp_path / "own.pt")
    assert history.steps[0] == 7
    assert_same(runs.state(run), runs.state(plain))


def test_a_hook_with_state_goes_on_counting(tmp_path):
    class Count:
        batches = 0

        def on_train_batch_end(self, run):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    for steps in (2, 5):
        train(max_steps=steps, model_dir=tmp_path, hooks=(hook := Count()))
    assert hook.batches == 5


def test_a_full_disk_leaves_earlier_checkpoints_whole(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill:
        def on_checkpoint_saved(self, run):
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))

    keys = {"max_steps": 6, "checkpoint_steps": 2, "keep_checkpoints": 1, "model_dir": tmp_path}
    try:
        with pytest.raises(CheckpointError, match="checkpoint_4.pt: File too large"):
            train(hooks=Fill(), **keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint_2.pt"]
    assert train(**keys)[1].steps == [3, 4, 5, 6]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_run_in_one_folder_is_refused(tmp_path, processes):
    class Second:
        def on_train_start(self, run):
            with pytest.raises(ConfigError, match="Another run is using"):
                train(max_steps=1, model_dir=tmp_path)

    assert train(max_steps=2, model_dir=tmp_path, hooks=Second(), num_processes=processes)[1].steps


def test_a_loaders_processes_do_not_keep_the_lock(tmp_path):
    first, _ = train(persistent_processes, max_steps=2, model_dir=tmp_path)
    assert train(persistent_processes, max_steps=3, model_dir=tmp_path)[1].steps == [3]
    del first


class Signal:
    def __init__(self, event, number, pid):
        setattr(self, event, self.send)
        self.number, self.pid, self.sent = number, pid, False

    def send(self, run):
        if run.global_step >= 3 and not self.sent:
            self.sent = True
            if not self.pid or is_main():  # a second Ctrl-C would not wait
                if self.pid in (False, os.getpid()):  # on Windows, `kill` gives no signal
                    signal.raise_signal(self.number)
                else:
                    os.kill(self.pid, self.number)


@pytest.mark.parametrize(
    "processes, number, event, to_caller",
    [
        (1, signal.SIGINT, "on_train_batch_start", True),
        (1, signal.SIGTERM, "on_eval_batch_start", True),
        (2, signal.SIGINT, "on_train_batch_start", True),
        (2, signal.SIGTERM, "on_train_batch_start", True),
        (2, signal.SIGTERM, "on_train_batch_start", False),
    ],
)
def test_a_signal_saves_and_then_acts(tmp_path, processes, number, event, to_caller):
    before = signal.getsignal(number)
    hook = Signal(event, number, to_caller and os.getpid())
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        train(max_steps=10**6, model_dir=tmp_path, hooks=hook, num_processes=processes)
    assert signal.getsignal(number) is before
    assert not list(tmp_path.glob(".stop*"))
    (saved,) = runs.saved_steps(tmp_path)
    whole, _ = train(max_steps=saved + 4, num_processes=processes)
    run, history = train(seed=1, num_steps=4, model_dir=tmp_path, num_processes=processes)
    assert history.steps[0] == saved + 1
    assert_same(runs.state(run), runs.state(whole), 0)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    def step(model, batch):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        warnings.warn("not reached", NanoAccelWarning, stacklevel=1)

    with pytest.raises(KeyboardInterrupt):
        train(step=step, max_steps=5, model_dir=tmp_path)
    assert runs.saved_steps(tmp_path) == []
