import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=[2, 3], ids="{} workers".format)
def workers(request):
    """Session scope orders the tests by this count, so each pool starts once."""
    return request.param
