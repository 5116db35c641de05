import os
import sys

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

# Tests run side by side, and threads that spin would starve each other. Before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Ray asks for the cloud's metadata address, so only scripts in the tests' own namespaces have it.
sys.modules["ray"] = None

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are imported, so its examples would
# depend on the tests that ran before. No setting turns that off.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session", params=[2, 3], ids="{} workers".format)
def workers(request):
    """Session scope orders the tests by this count, so each pool starts once."""
    return request.param


@pytest.fixture(autouse=True, scope="session")
def own_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        )
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def kernels():
    from nano_accel import native_library

    if not native_library.loaded():
        pytest.skip("no native library")
