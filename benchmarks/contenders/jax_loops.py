"""The tiny loops in JAX, each as one compiled step, from the weights and the batch of PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from torch import Tensor

from benchmarks.jobs import tiny
from benchmarks.jobs.loops import Epoch, Loop

# By PyTorch's names. A matrix is inputs by outputs, as is usual in JAX.
Weights = dict[str, Array]


def _linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _mlp(weights: Weights, name: str, x: Array, activation: Any = jnp.tanh) -> Array:
    for layer in (0, 2):
        x = activation(_linear(weights, f"{name}.{layer}", x))
    return _linear(weights, f"{name}.4", x)


def _regression(weights: Weights, x: Array, y: Array) -> Array:
    return jnp.square(_mlp(weights, "net", x) - y).mean()


def _ppo_update(
    weights: Weights, x: Array, action: Array, before: Array, gain: Array, worth: Array
) -> Array:
    log_std = weights["log_std"]
    log_prob = jax.scipy.stats.norm.logpdf(action, _mlp(weights, "actor", x), jnp.exp(log_std))
    ratio = jnp.exp(log_prob.sum(1) - before)
    loss = -jnp.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean()
    value_loss = jnp.square(_mlp(weights, "critic", x)[:, 0] - worth).mean()
    entropy = 0.5 + 0.5 * math.log(2 * math.pi) + log_std.mean()
    return loss + 0.5 * value_loss - 0.01 * entropy


def _dqn(weights: Weights, x: Array, after: Array, action: Array, reward: Array) -> Array:
    wanted = reward + 0.99 * _mlp(weights, "target", after, jax.nn.relu).max(1)
    values = jnp.take_along_axis(_mlp(weights, "net", x, jax.nn.relu), action, 1)
    return optax.huber_loss(values[:, 0], wanted).mean()


def _unrolled_cell(weights: Weights, x: Array) -> Array:
    def advance(state: tuple[Array, Array], now: Array) -> tuple[tuple[Array, Array], None]:
        h, c = state
        i, f, g, o = jnp.split(_linear(weights, "gates", jnp.concatenate([now, h], 1)), 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(x), 32))
    (h, _), _ = jax.lax.scan(advance, (zeros, zeros), x.swapaxes(0, 1))
    return jnp.abs(_linear(weights, "head", h) - x[:, 0, :1]).mean()


_LOOPS: dict[type, tuple[Callable[..., Array], Any]] = {
    tiny.Regression: (_regression, optax.adam(1e-3)),
    tiny.PPO: (
        _ppo_update,
        optax.chain(optax.clip_by_global_norm(tiny.PPO.max_norm), optax.adam(3e-4, eps=1e-5)),
    ),
    tiny.DQN: (_dqn, optax.rmsprop(2.5e-4, decay=0.99, eps_in_sqrt=False)),
    tiny.Cell: (_unrolled_cell, optax.sgd(0.01, momentum=0.9)),
}


def _array(tensor: Tensor) -> Array:
    return jnp.array(tensor.detach().numpy())


def prepare(loop: Loop) -> Epoch:
    if type(loop.model) not in _LOOPS:
        raise ValueError("only the tiny loops are written in JAX")
    # The loop reads each loss, so handing the step to another thread would only add to it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    loss_of, optimizer = _LOOPS[type(loop.model)]
    learned: Weights = {}
    frozen: Weights = {}
    for name, weight in loop.model.named_parameters():
        (learned if weight.requires_grad else frozen)[name] = _array(weight.t())
    batch = {name: _array(rows) for name, rows in loop.loader[0].items()}
    # A flat list is the cheapest state to pass, since no Python rebuilds Optax's tuples.
    leaves, structure = jax.tree.flatten((learned, optimizer.init(learned)))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(leaves: list[Array], frozen: Weights, batch: Any) -> tuple[list[Array], Array]:
        weights, state = jax.tree.unflatten(structure, leaves)
        loss, gradients = jax.value_and_grad(lambda own: loss_of(own | frozen, **batch))(weights)
        updates, state = optimizer.update(gradients, state)
        return jax.tree.leaves((optax.apply_updates(weights, updates), state)), loss

    def epoch() -> dict[str, Any]:
        nonlocal leaves
        losses = []
        for _ in loop.loader:
            leaves, loss = step(leaves, frozen, batch)
            losses.append(float(loss))
        return {"losses": losses}

    return epoch
