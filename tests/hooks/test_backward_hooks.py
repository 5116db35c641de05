import threading

import torch
from chains import installed


def leaf():
    return torch.ones((), requires_grad=True)


def doubling(proceed, request):
    return proceed(request.scaled(2))


def test_wrappers_reach_backward_and_grad_until_the_block_ends():
    x = leaf()
    with installed("backward", doubling, doubling):
        (x * 3).backward()
        assert x.grad == torch.autograd.grad(x * 3, x)[0] == 12
    assert torch.autograd.grad(x * 3, x)[0] == 3


def test_leaves_are_those_that_the_roots_depend_on_once_each():
    used, root, detached, found = leaf(), leaf(), leaf(), []

    def wrapper(proceed, request):
        found.extend(request.leaves())
        return proceed(request)

    with installed("backward", wrapper):
        torch.autograd.backward([used * used.exp() * detached.detach(), root])
    assert sorted(map(id, found)) == sorted([id(used), id(root)])


def test_another_threads_backward_is_left_alone():
    x = leaf()
    with installed("backward", doubling):
        thread = threading.Thread(target=(x * 3).backward)
        thread.start()
        thread.join()
    assert x.grad == 3
