import copy
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Tests run side by side, and threads that spin would starve each other. Before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Ray asks for the cloud's metadata address, so only scripts in the tests' own namespaces have it.
sys.modules["ray"] = None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are imported, so its examples would
# depend on the tests that ran before. No setting turns that off.
providers._get_local_constants = lambda: providers._local_constants


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture(scope="session", params=[2, 3], ids="{} workers".format)
def workers(request):
    """Session scope orders the tests by this count, so each pool starts once."""
    import forcing

    forcing.need_workers()
    return request.param


@pytest.fixture(autouse=sys.platform != "linux")
def skipped_if_it_has_workers(monkeypatch):
    """tests/systems shows what happens to such a call."""
    import forcing

    from nano_accel.distributed import launch

    def fit(job, usual=launch.fit_to_the_system):
        config = job.config
        if (
            config.num_processes > 1
            or config.counted_by == "measuring"
            or config.cpu_for_each_process
        ):
            forcing.need_workers()
        usual(job)

    monkeypatch.setattr(launch, "fit_to_the_system", fit)


@pytest.fixture(autouse=True, scope="session")
def own_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        )
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def kernels():
    from nano_accel.system import native_library

    if not native_library.loaded():
        pytest.skip("no native library")


@pytest.fixture(scope="session")
def both():
    """Runs `function` on two copies of `objects` from one seed: plain, then accelerated.

    Gives both results, and checks that both runs leave the generator in one state.
    """

    import torch

    from nano_accel import accelerate

    def run(function, *objects, **flags):
        results, states = [], []
        for each in (function, accelerate(function, **flags)):
            arguments = copy.deepcopy(objects)
            torch.manual_seed(1)
            results.append(each(*arguments))
            states.append(torch.get_rng_state())
        assert torch.equal(*states)
        return results

    return run


@pytest.fixture
def every_pass_applies(monkeypatch):
    """A CPU with every precision, on which any layer counts as large, and our kernels win."""
    import forcing

    from nano_accel.autotune import Tuner
    from nano_accel.system import cpus

    monkeypatch.setattr(cpus, "has_native", lambda dtype: True)
    for setting in forcing.THRESHOLDS:
        if setting[1] != "_FEWEST_TO_SKIP":
            monkeypatch.setattr(*setting)
    monkeypatch.setattr(Tuner, "choose", lambda _, key, names, measure: names["PyTorch" in names])
    forcing.cache.for_passes.cache_clear()
    yield
    forcing.cache.for_passes.cache_clear()
