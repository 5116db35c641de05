import random
import types

import numpy as np
import torch

from nano_accel.system.rollback import Rollback


def test_objects_memory_and_generators_go_back_as_often_as_asked():
    owner, tensor, array = types.SimpleNamespace(count=0), torch.zeros(2), np.zeros(2)
    rollback, numbers = Rollback([owner], [array]), []
    for _ in range(2):
        owner.count += 1
        for _ in range(2):
            rollback.save(tensor)
            tensor += 1
        array += 3
        numbers.append((torch.rand(()).item(), random.random(), np.random.rand()))
        rollback.restore()
        assert (owner.count, tensor.tolist(), array.tolist()) == (0, [0, 0], [0, 0])
    assert numbers[0] == numbers[1]
