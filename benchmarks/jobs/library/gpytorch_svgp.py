"""GPyTorch: a variational GP with 500 inducing points, in batches of 1,024."""

from __future__ import annotations

import gpytorch
import numpy as np
import torch
from sklearn.datasets import make_friedman1

X, Y = make_friedman1(13_312, 18, noise=1, random_state=0)
X, Y = torch.from_numpy(X.astype(np.float32)), torch.from_numpy(((Y - 14) / 5).astype(np.float32))


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, points: torch.Tensor) -> None:
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, posterior))
        self.level = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(x))


def train() -> list[float]:
    torch.manual_seed(0)
    model, noise = Process(X[:500].clone()), gpytorch.likelihoods.GaussianLikelihood()
    bound, losses = gpytorch.mlls.VariationalELBO(noise, model, len(X)), []
    optimizer = torch.optim.Adam([*model.parameters(), *noise.parameters()], 0.01)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 1024, shuffle=True)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            loss = -bound(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses
