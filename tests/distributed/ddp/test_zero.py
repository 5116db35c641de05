import copy
import io

import every_worker
import oracle
import pytest
import torch
from every_worker import in_workers, own
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from zoo.parts import descend

import nano_accel
from nano_accel import DivergenceError
from nano_accel.distributed.split import zero
from nano_accel.system import native_library
from nano_accel.system.patching import patched


def wide():
    return nn.Sequential(nn.Linear(6, 30_011), nn.Tanh(), nn.Linear(30_011, 13))


def steps(model, optimizer, count):
    for _ in range(count):
        descend(optimizer, model(own(torch.randn(6, 6))).square().mean())


def is_pooled(optimizer):
    return any(type(v) is not torch.Tensor for s in optimizer.state.values() for v in s.values())


def expect_shared(optimizer, shared=True):
    assert is_pooled(optimizer) == (shared and nano_accel.world_size() > 1)


def check(train, workers=2, kind=torch.optim.Adam, options=None, **flags):
    def make():
        model = wide()
        groups = [{"params": model[0].parameters(), "lr": 2e-4}, {"params": model[2].parameters()}]
        return train, model, kind(groups, lr=1e-4, **(options or {"eps": 1e-4}))

    return every_worker.check(make, workers, **flags)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {"amsgrad": True, "eps": 1e-4}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "eps": 1e-4}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}),
        *((kind, None) for kind in ("NAdam", "RAdam", "Adamax", "Adadelta")),
    ],
)
def test_each_optimizer_gives_the_plain_result(kind, options):
    def train(model, optimizer):
        steps(model, optimizer, 7)
        expect_shared(optimizer)

    assert "shared_step" in check(train, 2, getattr(torch.optim, kind), options).applied


def test_the_loop_reads_and_changes_plain_state(workers):
    def train(model, optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        steps(model, optimizer, 1)
        held = optimizer.state[model[2].weight]["exp_avg"]
        steps(model, optimizer, 8)
        scheduler.step()
        expect_shared(optimizer)
        seen = [torch.tensor(held), model[2].weight.grad.clone()]
        saved = io.BytesIO()
        if nano_accel.is_main():
            torch.save(optimizer.state_dict(), saved)
            seen.append(torch.load(io.BytesIO(saved.getvalue())))
        steps(model, optimizer, 3)
        expect_shared(optimizer)
        held.mul_(0.5)
        best = copy.deepcopy(optimizer.state_dict())
        steps(model, optimizer, 1)
        optimizer.load_state_dict(copy.deepcopy(best))
        steps(model, optimizer, 3)
        expect_shared(optimizer)
        return seen

    with pytest.warns(UserWarning, match="copy construct"):
        check(train, workers)


def test_a_view_of_the_state_is_never_stale():
    def train(model, optimizer):
        steps(model, optimizer, 1)
        view = optimizer.state[model[2].weight]["exp_avg"][0]
        steps(model, optimizer, 5)
        expect_shared(optimizer, False)
        return view.clone()

    check(train)


def test_a_hook_and_a_closure_see_every_gradient():
    def train(model, optimizer):
        seen = []
        steps(model, optimizer, 5)
        optimizer.zero_grad()
        optimizer.step(lambda: model(torch.randn(3, 6)).sum().backward())
        optimizer.register_step_post_hook(lambda *_: seen.append(model[2].weight.grad.sum()))
        steps(model, optimizer, 9)
        return seen

    check(train)


def test_state_is_whole_after_an_exception_and_sharded_again_in_the_next_call():
    def train(model, optimizer):
        steps(model, optimizer, 6)
        expect_shared(optimizer)
        if nano_accel.rank() == nano_accel.world_size() - 1:
            raise KeyError("stop")
        steps(model, optimizer, 1)

    def twice(wrap):
        with oracle.seeded():
            model = wide()
            optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-4)
            for _ in range(2):
                torch.manual_seed(1)
                with pytest.raises(KeyError):
                    wrap(train)(model, optimizer)
            return model.state_dict(), optimizer

    oracle.assert_same(twice(in_workers), twice(lambda function: function))


def test_an_optimizer_made_after_setup_is_sharded_and_whole_when_dropped():
    def train():
        model = wide()
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-4)
        nano_accel.setup(model, optimizer)
        steps(model, optimizer, 5)
        nano_accel.setup(nn.Linear(2, 2), [])
        second = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-4)
        steps(model, second, 6)
        expect_shared(second)
        return optimizer.state_dict(), second.state_dict()

    every_worker.check(lambda: (train,))


@pytest.mark.parametrize(
    "flags", [{"auto_lr": True}, {"precision": 16}, {"sparsity": 0.5}], ids=lambda f: str(*f)
)
@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_other_passes_give_the_same_bits_with_it_and_without(flags):
    def train(model, optimizer, loader):
        for x in loader:
            descend(optimizer, model(x).square().mean())
        return is_pooled(optimizer)

    def run(**more):
        with oracle.seeded(torch.float32):
            model = nn.Sequential(nn.Linear(1100, 1000), nn.Tanh(), nn.Linear(1000, 2))
            optimizer = torch.optim.Adam(model.parameters(), 1e-4)
            loader = torch.utils.data.DataLoader(torch.randn(32, 1100), 2)
            pooled = in_workers(train, **flags, **more)(model, optimizer, loader)
            return pooled, (model.state_dict(), optimizer)

    (pooled, shared), (_, whole) = run(), run(disable=["shared_step"])
    assert pooled or not native_library.loaded()
    oracle.assert_same(shared, whole, 0)


@pytest.mark.skipif(not native_library.loaded(), reason="no native library")
@pytest.mark.parametrize(
    ("processes", "kind", "options", "threads"),
    [(2, "Adam", {}, 1), (2, "Adam", {"weight_decay": 0.1}, 3), (3, "AdamW", {}, 2)],
)
def test_our_adam_sends_every_weight_that_it_changes(processes, kind, options, threads):
    def train(model, optimizer):
        before, seen = torch.get_num_threads(), set()

        def call(name, *arguments, call=native_library.call):
            seen.add(name)
            return call(name, *arguments)

        with patched(native_library, "call", call):
            for count in (6, 6, 6, 6, 6, 6, 9000, 6):
                optimizer.zero_grad()
                model(own(torch.randint(40_001, (count,)))).square().mean().backward()
                torch.set_num_threads(threads + nano_accel.rank() % 2)
                optimizer.step()
                torch.set_num_threads(before)
        return "adam_step_shard" in seen, nano_accel.all_gather(model[0].weight.sum().item())

    def run(**flags):
        with oracle.seeded(torch.float32):
            model = nn.Sequential(nn.Embedding(40_001, 51), nn.Linear(51, 701))
            first, second = (layer.parameters() for layer in model)
            groups = [{"params": first, "lr": 0.1}, {"params": second, "betas": (0.5, 0.9)}]
            optimizer = getattr(torch.optim, kind)(groups, **options)
            shared, sums = in_workers(train, num_processes=processes, **flags)(model, optimizer)
            return shared, (sums, model.state_dict(), optimizer)

    (shared, found), (_, whole) = run(), run(disable=["shared_step"])
    assert shared
    oracle.assert_same(found, whole, 0)


def test_weights_that_one_worker_changes_alone_are_still_an_error():
    @in_workers
    def train(model, optimizer):
        steps(model, optimizer, 6)
        model(torch.randn(3, 6)).sum().backward()
        if nano_accel.is_main():
            model[2].weight.data.mul_(0.5)
        optimizer.step()

    with oracle.seeded(), pytest.raises(DivergenceError, match="weights of worker 1"):
        train(model := wide(), torch.optim.Adam(model.parameters()))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.integers(2, 5))
def test_the_shards_fit_a_slot_and_cover_each_weight_once(lengths, count):
    seen = [torch.zeros(length) for length in lengths]
    for shards in zero._shards_by_round(tuple(lengths), 256, count):
        assert len(shards) == count
        for shard in shards:
            assert sum(len(seen[index][cut].add_(1)) for index, cut in shard) <= 256
    assert all(each.eq(1).all() for each in seen)
