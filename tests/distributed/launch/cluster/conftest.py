import hosts_network
import pytest


@pytest.fixture
def hosts():
    try:
        made = hosts_network.two_hosts()
        both = made.__enter__()
    except hosts_network.Unavailable as error:
        pytest.skip(f"network namespaces can't be made here: {error}")
    try:
        yield both
    finally:
        made.__exit__(None, None, None)
