"""Diffusers: a small UNet2DModel with attention learns to denoise Fashion-MNIST at 32x32."""

from __future__ import annotations

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel

from benchmarks.jobs.data import fashion_bytes

PADDED = np.pad(fashion_bytes("t10k")[0][:96, None], [(0, 0), (0, 0), (2, 2), (2, 2)])
IMAGES = torch.from_numpy(PADDED.astype(np.float32) / 127.5 - 1)


def train() -> list[float]:
    torch.manual_seed(0)
    model = UNet2DModel(
        sample_size=32,
        in_channels=1,
        out_channels=1,
        block_out_channels=(64, 128, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    schedule, optimizer, losses = DDPMScheduler(), torch.optim.AdamW(model.parameters(), 1e-4), []
    for clean in IMAGES.split(16):
        noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),))
        guess = model(schedule.add_noise(clean, noise, times), times).sample
        loss = torch.nn.functional.mse_loss(guess, noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
