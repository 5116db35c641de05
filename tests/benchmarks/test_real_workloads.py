"""The fourteen's losses follow plain's as closely as plain's own do with another thread count."""

import pytest
import threads
import torch

from benchmarks.jobs import data
from benchmarks.jobs.groups import WORKLOADS
from nano_accel import accelerate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STEPS = 20
# The contract lets one operator round 4 times as much, and one pair of runs is a noisy yardstick.
FACTOR = 10
# For workloads whose sums the thread count hardly reorders: about a hundred float32 roundings.
FLOOR = 1e-5


@pytest.fixture(scope="module")
def real_workloads():
    for module in ("transformers", "peft", "PIL"):
        pytest.importorskip(module)
    try:
        data.fashion_mnist("t10k")
    except FileNotFoundError:
        pytest.skip("Install Debian's dataset-fashion-mnist, or set FASHION_MNIST_DIR.")
    from benchmarks.jobs import workloads

    return workloads


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_losses_follow_plains(real_workloads, name):
    def losses(train, thread_count):
        with threads.using(2):  # the data must not depend on the count
            built = real_workloads.build(name, STEPS)
        with threads.using(thread_count):
            return torch.tensor(train(*built)["losses"], dtype=torch.float64)

    def drift(others):
        return ((others - plain).abs().max() / plain.abs().mean()).item()

    plain = losses(real_workloads.train, 2)
    own = drift(losses(real_workloads.train, 1))
    assert drift(losses(accelerate(real_workloads.train), 2)) <= max(FACTOR * own, FLOOR)
