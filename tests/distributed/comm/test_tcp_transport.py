import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nano_accel.distributed.comm.tcp_transport import TcpTransport
from nano_accel.distributed.launch.cluster import addresses, connect


def pair():
    near, far = socket.socketpair()
    return TcpTransport({1: near}), TcpTransport({0: far})


@given(st.lists(st.sampled_from([0, 1, 16, 70_000, 600_000]), min_size=1, max_size=4))
def test_payloads_of_any_size_cross_in_order_while_both_sides_send(lengths):
    first, second = pair()
    for number, length in enumerate(lengths):
        first.send([1], bytes([number]) * length)
        second.send([0], bytes([number + 1]) * length)
    for number, length in enumerate(lengths):
        while not (first.has_payload(1) and second.has_payload(0)):
            first.poll(0)
            second.poll(0)
        assert second.take(0) == bytes([number]) * length
        assert first.take(1) == bytes([number + 1]) * length
    first.close()
    second.close()


def test_a_later_stage_cancels_an_earlier_one_and_drops_its_payloads():
    first, second = pair()
    first.send([1], b"stale")
    second.next_stage()
    second.send([0], b"regroup")
    first.poll(5)
    assert first.has_left(1) and not first.has_payload(1)
    first.next_stage()
    first.send([1], b"fresh")
    second.poll(5)
    assert second.has_payload(0) and second.take(0) == b"fresh"
    assert first.has_payload(1) and first.take(1) == b"regroup"
    first.close()
    second.close()


@pytest.mark.parametrize("reason", [None, "raised"])
def test_only_a_close_without_leave_is_a_death(reason):
    first, second = pair()
    if reason:
        second.leave(reason)
    second.close()
    while not first.lost:
        first.poll(5)
    assert (first.leave_reason(1), first.has_deaths()) == (reason, reason is None)
    first.next_call()
    assert first.has_deaths()


def test_a_client_without_the_secret_is_disconnected():
    with addresses.listen("127.0.0.1") as listener:
        clients = [socket.create_connection(listener.getsockname()) for _ in range(3)]
        clients[0].close()
        clients[1].sendall(b"GET / HTTP/1.1")
        clients[2].sendall(b"secret, and more")
        with connect.accept(listener, "secret") as end:
            assert end.recv(100) == b", and more"
        with pytest.raises(TimeoutError):
            connect.accept(listener, "secret", 0.01)
        for client in clients:
            client.close()
