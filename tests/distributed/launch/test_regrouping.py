"""Wherever each rank gives up, `regroup` resynchronises them all. Threads stand for the ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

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


def test_nobody_waits_for_a_worker_that_has_left_or_died():
    assert on_ranks(3, lambda t: t.regroup() if t.rank else t.leave()) == [None, False, False]
    assert on_ranks(3, lambda t: t.regroup() if t.rank else t.abandon()) == [None, False, False]
