"""Wherever each worker gives up, all of them meet again. Threads stand for the workers."""

import os
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel.distributed.comm.shm_transport import ShmTransport, Wiring
from nano_accel.distributed.comm.transport import Cancelled


def on_boards(count, work):
    wiring = Wiring.create(count)
    with ThreadPoolExecutor(count) as threads:
        try:
            boards = [ShmTransport(wiring, rank, spin=False) for rank in range(count)]
            return list(threads.map(work, boards, timeout=60))
        finally:
            wiring.abandon()
            threads.shutdown()
            for descriptor in wiring.descriptors():
                os.close(descriptor)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=2, max_size=4))
def test_workers_meet_again_wherever_each_gave_up(plans):
    def work(board):
        last, in_its_sleep = plans[board.rank]

        def interrupted(spin_until):
            raise Cancelled

        try:
            for number in range(last + in_its_sleep):
                if number == last:
                    board.sleep = interrupted
                assert board.barrier(bytes([number])) == [bytes([number])] * board.size
        except Cancelled:
            pass
        vars(board).pop("sleep", None)
        return board.regroup() and [board.barrier(bytes([board.rank, n])) for n in range(5)]

    notes = [[bytes([rank, n]) for rank in range(len(plans))] for n in range(5)]
    assert on_boards(len(plans), work) == [notes] * len(plans)


def test_nobody_waits_for_a_worker_that_has_left_or_died():
    assert on_boards(3, lambda b: b.regroup() if b.rank else b.leave()) == [None, False, False]
    assert on_boards(3, lambda b: b.regroup() if b.rank else b.abandon()) == [None, False, False]
