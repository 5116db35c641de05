import random

import torch

from nano_accel.distributed.comm import heap


def test_blocks_never_overlap_and_freed_ones_are_used_again(monkeypatch):
    monkeypatch.setattr(heap, "_SEGMENT_BYTES", 1 << 16)
    own, draw, alive = heap.Heap(), random.Random(0), {}
    for number in range(3000):
        alive[number] = own.empty([draw.randint(1, 900)], [1], torch.int32).fill_(number)
        if len(alive) > 40:
            assert (alive.pop(old := draw.choice([*alive])) == old).all()
    assert len(own.segments) <= 3
    own.close()
    assert all((tensor == number).all() for number, tensor in alive.items())


def test_an_expanded_tensor_is_copied_once():
    own, tensor = heap.Heap(), torch.arange(6.0).view(2, 1, 3).mT.expand(2, 3, 1000)
    shared = own.take_in(tensor)
    assert torch.equal(shared, tensor) and shared.untyped_storage().nbytes() <= 64
    assert own.take_in(shared) is shared
