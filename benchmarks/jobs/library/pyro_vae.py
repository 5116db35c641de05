"""Pyro: a VAE (784-400-50) on binarised Fashion-MNIST, trained by SVI with Pyro's Adam."""

from __future__ import annotations

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

from benchmarks.jobs.data import fashion_bytes

PIXELS = torch.from_numpy((fashion_bytes("t10k")[0].reshape(-1, 784) > 127).astype(np.float32))


def train() -> list[float]:
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    encoder = nn.Sequential(nn.Linear(784, 400), nn.Softplus(), nn.Linear(400, 100))
    decoder = nn.Sequential(nn.Linear(50, 400), nn.Softplus(), nn.Linear(400, 784), nn.Sigmoid())

    def model(x: torch.Tensor) -> None:
        pyro.module("decoder", decoder)
        with pyro.plate("images", len(x)):
            code = pyro.sample("code", dist.Normal(x.new_zeros(len(x), 50), 1.0).to_event(1))
            pyro.sample("pixels", dist.Bernoulli(decoder(code)).to_event(1), obs=x)

    def guide(x: torch.Tensor) -> None:
        pyro.module("encoder", encoder)
        with pyro.plate("images", len(x)):
            mean, log_scale = encoder(x).chunk(2, 1)
            pyro.sample("code", dist.Normal(mean, log_scale.exp()).to_event(1))

    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
    return [svi.step(x) / len(x) for _ in range(8) for x in PIXELS.split(256)]
