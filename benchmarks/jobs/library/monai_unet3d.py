"""MONAI: its residual 3-D U-Net (instance norm, PReLU) on 96^3 patches with the Dice loss."""

from __future__ import annotations

import numpy as np
import torch
from monai.losses import DiceLoss
from monai.networks.nets import UNet

RANDOM = np.random.default_rng(0)
GRID = np.indices((96, 96, 96), np.float32)
CENTRES = RANDOM.uniform(30, 66, (4, 3, 1, 1, 1))
MASKS = (np.linalg.norm(GRID - CENTRES, axis=1, keepdims=True) < 20).astype(np.float32)
SCANS = MASKS + RANDOM.standard_normal(MASKS.shape, np.float32)


def train() -> list[float]:
    torch.manual_seed(0)
    model = UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    dice, losses = DiceLoss(to_onehot_y=True, softmax=True), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    scans, masks = torch.from_numpy(SCANS), torch.from_numpy(MASKS)
    for _ in range(3):
        for x, y in zip(scans.split(2), masks.split(2), strict=True):
            optimizer.zero_grad()
            loss = dice(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses
