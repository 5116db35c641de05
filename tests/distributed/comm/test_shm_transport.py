"""Rounds, leaving and regrouping. Threads stand for the ranks."""

import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel.distributed.comm import shm_transport
from nano_accel.distributed.comm.shm_transport import ShmHandles, ShmTransport
from nano_accel.distributed.comm.transport import Cancelled


def on_ranks(count, work):
    handles = ShmHandles.create(count)
    with ThreadPoolExecutor(count) as threads:
        try:
            transports = [ShmTransport(handles, rank, spin=False) for rank in range(count)]
            return list(threads.map(work, transports, timeout=60))
        finally:
            handles.abandon()
            threads.shutdown()
            for descriptor in handles.descriptors():
                os.close(descriptor)


@pytest.mark.parametrize("count", [2, 3, 8, 32])
def test_a_round_takes_two_writes_for_each_rank_but_the_first(count, monkeypatch):
    writes = []

    def write(pipe, data):
        writes.append(data)
        return os.write(pipe, data)

    def work(transport):
        for number in range(9):
            payloads = transport.barrier(bytes([transport.rank, number]))
            assert payloads == [bytes([rank, number]) for rank in range(count)]

    monkeypatch.setattr(shm_transport, "os", types.SimpleNamespace(**vars(os) | {"write": write}))
    on_ranks(count, work)
    assert len(writes) - count == 9 * 2 * (count - 1)  # less those of `abandon`


@pytest.mark.parametrize("leaving", range(4))
def test_the_others_finish_the_rounds_of_a_rank_that_leaves_and_no_more(leaving):
    def work(transport):
        try:
            while transport.rank != leaving or transport.rounds < 5:
                transport.barrier(b"")
            transport.leave()
        except Cancelled:
            pass
        return transport.rounds

    assert on_ranks(4, work) == [5] * 4


@pytest.mark.parametrize("ending", ["leave", "abandon"])
def test_a_wait_is_cancelled_while_rank_0_is_busy_elsewhere(ending):
    cancelled = threading.Event()

    def work(transport):
        if transport.rank == 1:
            getattr(transport, ending)()
        elif transport.rank == 2:
            with pytest.raises(Cancelled):
                transport.barrier(b"")
            cancelled.set()
        return cancelled.wait(30)

    assert on_ranks(3, work) == [True] * 3


@pytest.mark.parametrize("receiving", range(3))
def test_ctrl_c_is_raised_on_all_ranks_in_the_first_round_that_none_shields(receiving):
    def work(transport):
        transport.interrupts_received = int(transport.rank == receiving)
        transport.shields = int(transport.rank == 2)
        transport.barrier(b"")
        transport.shields = 0
        with pytest.raises(KeyboardInterrupt):
            transport.barrier(b"")
        return transport.barrier(b"on")

    assert on_ranks(3, work) == [[b"on"] * 3] * 3


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=2, max_size=4))
def test_ranks_resynchronise_wherever_each_gave_up(plans):
    def work(transport):
        last, in_its_sleep = plans[transport.rank]

        def interrupted(spin_until):
            raise Cancelled

        try:
            for number in range(last + in_its_sleep):
                if number == last:
                    transport.sleep = interrupted
                assert transport.barrier(bytes([number])) == [bytes([number])] * transport.size
        except Cancelled:
            pass
        vars(transport).pop("sleep", None)
        return transport.regroup() and [
            transport.barrier(bytes([transport.rank, n])) for n in range(5)
        ]

    payloads = [[bytes([rank, n]) for rank in range(len(plans))] for n in range(5)]
    assert on_ranks(len(plans), work) == [payloads] * len(plans)


@pytest.mark.parametrize("ending", ["leave", "abandon"])
@pytest.mark.parametrize("gone", [0, 1])
def test_nobody_regroups_with_a_worker_that_has_left_or_died(gone, ending):
    together = on_ranks(3, lambda t: getattr(t, ending)() if t.rank == gone else t.regroup())
    assert together == [None if rank == gone else False for rank in range(3)]
