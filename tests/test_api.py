import inspect

import oracle
import pytest
import torch
from every_worker import in_workers
from zoo.parts import batches, classify, fit, mlp, sgd

import nano_accel
from nano_accel import ConfigError, NanoTrainer, accelerate


def test_the_decorator_keeps_the_name_and_the_signature():
    for wrapped in (accelerate(fit), accelerate()(fit), accelerate(fit, precision=32)):
        assert wrapped.__name__ == "fit"
        assert inspect.signature(wrapped) == inspect.signature(fit)
        assert wrapped.report.mode == "not called yet"


@pytest.mark.parametrize("wrong", [2, mlp(), lambda: (yield)], ids=["flag", "model", "generator"])
def test_what_is_not_a_plain_function_is_refused(wrong):
    with pytest.raises(ConfigError):
        accelerate(wrong)


def test_objects_are_found_by_keyword(workers):
    train, model = accelerate(fit, num_processes=workers, disable="tuning"), mlp()
    train(loader=batches(), optimizer=sgd(model), model=model)
    oracle.assert_shared(train.report, workers)
    assert len(train.report.cores) == workers


def test_a_call_for_each_epoch_equals_plain(workers):
    def run(train):
        with oracle.seeded():
            args = classify(mlp())[1:]
            return [train(*args) for _ in range(3)], args

    oracle.assert_same(run(accelerate(fit, num_processes=workers)), run(fit))


class Trainer(NanoTrainer):
    def train(self, epochs):
        model = mlp()
        self.model, optimizer, loader = self.setup(model, sgd(model), batches())
        return [fit(self.model, optimizer, loader) for _ in range(epochs)]


def test_a_trainer_gives_the_result_of_one_process(workers):
    results = []
    for trainer in (Trainer(), Trainer(num_processes=workers, disable="tuning")):
        with oracle.seeded():
            results.append((trainer.train(2), trainer.model))
    oracle.assert_same(*results)
    oracle.assert_shared(trainer.report, workers)


def test_setup_gives_the_same_objects_flat_and_in_order():
    model, loader = mlp(), batches()
    first, second = sgd(model), sgd(model)
    for setup in (nano_accel.setup, accelerate(lambda *args: nano_accel.setup(*args))):
        assert setup(model, [first, second], loader) == (model, first, second, loader)
        assert setup(model) is model
    with pytest.raises(ConfigError, match="setup.model, optimizer"):
        nano_accel.setup(first, model)


@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_setup_applies_the_passes_to_what_it_takes_in():
    @accelerate(precision="bf16")
    def run():
        model = nano_accel.setup(torch.nn.Linear(6, 3))
        return model(torch.randn(4, 6)).detach()

    output = run()
    assert torch.equal(output, output.bfloat16().float())


def collect():
    nano_accel.barrier()
    rank = nano_accel.rank()
    own = torch.tensor([rank, 2.0])
    with nano_accel.local(), nano_accel.no_sync():
        alone = nano_accel.all_gather(rank)
    reduced = {op: nano_accel.all_reduce(rank, op) for op in ("mean", "sum", "min", "max")}
    tensor = nano_accel.all_reduce(own, "sum")
    assert tensor is not own and own.tolist() == [rank, 2]
    mains = nano_accel.all_gather(nano_accel.is_main())
    return nano_accel.world_size(), mains, reduced, tensor.tolist(), alone


def expected_from(count):
    total = sum(range(count))
    reduced = {"mean": total / count, "sum": total, "min": 0, "max": count - 1}
    return count, [True] + [False] * (count - 1), reduced, [total, 2 * count], [0]


def test_collectives_work_outside_a_call_and_with_one_process():
    assert collect() == accelerate(collect)() == expected_from(1)


def test_collectives_combine_the_workers(workers):
    assert in_workers(collect, num_processes=workers)() == expected_from(workers)
    assert accelerate(collect, num_processes=workers)() == expected_from(1)


@pytest.mark.parametrize(("value", "op"), [(1, "median"), ({"loss": 1}, "sum")])
def test_all_reduce_refuses_what_it_cannot_reduce(value, op):
    with pytest.raises(ConfigError):
        nano_accel.all_reduce(value, op)


def test_a_nested_call_is_part_of_the_outer_one(workers):
    inner = accelerate(fit, num_processes=2)

    def run(wrap):
        with oracle.seeded():
            return wrap(lambda *args: inner(*args))(*classify(mlp())[1:])

    with oracle.seeded():
        expected = fit(*classify(mlp())[1:])
    oracle.assert_same(run(accelerate(num_processes=workers)), expected)
    oracle.assert_same(run(accelerate), expected)
