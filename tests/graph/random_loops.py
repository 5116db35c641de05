"""What a loop may do between a model's call, its loss and backward."""

import contextlib

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def _some(r, tensors):
    """None that overlaps itself, since that can't be written to."""
    return [each for each in tensors if r.random() < 0.5 and all(each.stride())]


def _freeze(r, undo, model, pool, x):
    for each in _some(r, pool.parameters):
        undo.callback(each.requires_grad_, each.requires_grad)
        each.requires_grad_(False)


def _freeze_for_a_moment(r, undo, model, pool, x):
    with contextlib.ExitStack() as own:
        _freeze(r, own, model, pool, x)
        pool.results += [each.detach().sum() for each in pool.values]


def _write_weights(r, undo, model, pool, x):
    for each in _some(r, pool.parameters):
        each.data.mul_(-0.75)


def _write_weights_through_numpy(r, undo, model, pool, x):
    for each in _some(r, pool.parameters):
        each.detach().numpy()[...] *= 1.25


def _replace_weights(r, undo, model, pool, x):
    for each in _some(r, pool.parameters):
        each.data = each.data * -0.75


def _write_activations(r, undo, model, pool, x):
    for each in _some(r, [x, *pool.values, *pool.kept]):
        each.data.mul_(0.75) if r.random() < 0.5 else each.detach().numpy().__imul__(-0.5)


def _change_flags(r, undo, model, pool, x):
    flags = sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None)
    undo.enter_context(r.choice([*flags, torch.device("cpu")]))


def _call_another_model(r, undo, model, pool, x):
    other = nn.Sequential(nn.Linear(x.shape[-1], 8), nn.GELU())
    pool.results.append(other(x.detach()).detach())


def _call_it_again(r, undo, model, pool, x):
    names = model.names
    with torch.set_grad_enabled(r.random() < 0.5):
        pool.kept += model(x.detach().clone()).values
    model.names = names


def _keep_gradients(r, undo, model, pool, x):
    for each in _some(r, [*pool.values, *pool.kept]):
        if each.requires_grad:
            each.retain_grad()
            pool.retained.append(each)


ACTIONS = [
    *(_freeze, _freeze_for_a_moment, _change_flags, _call_another_model, _call_it_again),
    *(_write_weights, _write_weights_through_numpy, _replace_weights, _write_activations),
    _keep_gradients,
]


@contextlib.contextmanager
def meanwhile(r, model, pool, x):
    """Does a few things. Frozen weights and changed flags stay so for the block."""
    with contextlib.ExitStack() as undo:
        for action in r.sample(ACTIONS, r.choice([0, 0, 1, 1, 2])):
            model.names.append(action.__name__)
            action(r, undo, model, pool, x)
        yield
