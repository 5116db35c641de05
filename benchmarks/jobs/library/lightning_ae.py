"""Lightning: a small autoencoder on Fashion-MNIST, read through torchvision's transforms."""

from __future__ import annotations

import lightning
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from benchmarks.jobs.data import fashion_bytes

IMAGES, _ = fashion_bytes("t10k")
PREPARE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.29, 0.35)])


class Pictures(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return len(IMAGES)

    def __getitem__(self, index: int) -> torch.Tensor:
        return PREPARE(Image.fromarray(IMAGES[index]))


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 3))
        self.up = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 784))
        self.losses: list[float] = []

    def training_step(self, images: torch.Tensor, index: int) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.up(self.down(images)), images.flatten(1))
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def train() -> list[float]:
    lightning.seed_everything(0, verbose=False)
    module = Autoencoder()
    trainer = lightning.Trainer(
        max_epochs=4,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(Pictures(), 32, shuffle=True))
    return module.losses
