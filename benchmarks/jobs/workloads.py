"""Fourteen jobs of the kinds that people run on CPUs. Eight use transformers' model code.

`build(name, steps)` gives `(model, optimizer, loader)`, and `train` is the one loop for them all.
Models are built from their configurations, so nothing is downloaded. It needs transformers, peft
and Pillow.
"""

from __future__ import annotations

import io
import math
import re
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.jobs.data import fashion_mnist, library_source
from benchmarks.jobs.groups import GROUPS

Batch = dict[str, Any]
Built = tuple[nn.Module, Any]


def paragraphs(count: int, vocabulary: int) -> list[Tensor]:
    """Token ids of real text, 8 to 128 long. 0 is the padding."""
    found = []
    for text in library_source().split(b"\n\n")[::7]:
        words = re.findall(rb"\w+|\S", text)[:128]
        if len(words) >= 8:
            found.append(torch.tensor([zlib.crc32(word) % (vocabulary - 1) + 1 for word in words]))
    return [found[i % len(found)] for i in range(count)]


def padded(rows: list[Tensor]) -> Batch:
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def classified(rows: list[Tensor]) -> Batch:
    return padded(rows) | {"labels": torch.tensor([int(len(row) > 40) for row in rows])}


def continued(rows: list[Tensor]) -> Batch:
    """Instruction tuning: the first third is the prompt, and has no loss."""
    labels = [row.masked_fill(torch.arange(len(row)) < len(row) // 3, -100) for row in rows]
    return padded(rows) | {"labels": pad_sequence(labels, True, -100)}


def shortened(rows: list[Tensor]) -> Batch:
    return padded(rows) | {"labels": pad_sequence([row[::3] for row in rows], True, -100)}


def text_loader(steps: int, batch: int, vocabulary: int, collate: Callable[..., Batch]) -> Any:
    rows: Any = paragraphs(steps * batch, vocabulary)
    return DataLoader(rows, batch, shuffle=True, collate_fn=collate)


def picture_loader(steps: int, batch: int, side: int) -> Any:
    images, labels = fashion_mnist("t10k")
    pixels = F.interpolate(images[: steps * batch], side, mode="bilinear").repeat(1, 3, 1, 1)
    rows: Any = [{"pixel_values": x, "labels": y} for x, y in zip(pixels, labels, strict=False)]
    return DataLoader(rows, batch, shuffle=True)


def bert(steps: int) -> Built:
    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
    return model, text_loader(steps, 8, 30522, classified)


def gpt2(steps: int) -> Built:
    """DistilGPT2's shape, on text that is packed into blocks: nothing is padded."""
    ids = torch.cat(paragraphs(steps * 16, 50257))[: steps * 256].view(-1, 128)
    rows: Any = [{"input_ids": row, "labels": row} for row in ids]
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), DataLoader(rows, 2, shuffle=True)


def llama_lora(steps: int) -> Built:
    """Ten of SmolLM2-135M's thirty layers."""
    config = hf.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=10,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    adapters = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(hf.LlamaForCausalLM(config), adapters)
    return model, text_loader(steps, 4, 49152, continued)


def t5(steps: int) -> Built:
    model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0))
    return model, text_loader(steps, 8, 32128, shortened)


def resnet50(steps: int) -> Built:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10))
    return model, picture_loader(steps, 16, 112)


def mobilenet(steps: int) -> Built:
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=10))
    return model, picture_loader(steps, 16, 160)


def vit(steps: int) -> Built:
    config = hf.ViTConfig(
        hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=10
    )
    return hf.ViTForImageClassification(config), picture_loader(steps, 8, 224)


class Photos(Dataset[Batch]):
    """JPEGs that are decoded, cropped at random, turned and flipped, one at a time."""

    def __init__(self, count: int) -> None:
        images, self.labels = fashion_mnist("t10k")
        self.files = []
        for image in images[:count]:
            large = F.interpolate(image[None], (375, 500), mode="bilinear")[0, 0, :, :, None]
            pixels = (large * 80 + 70 + torch.randn(375, 500, 3) * 8).clamp(0, 255).byte()
            Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Batch:
        left, top, turn, flip = torch.rand(4).tolist()
        box = (left * 200, top * 75, left * 200 + 300, top * 75 + 300)
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB")
        image = image.resize((128, 128), box=box).rotate(turn * 30 - 15)
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(128, 128, 3)
        x = (pixels.permute(2, 0, 1) / 255 - 0.45) / 0.225
        return {"pixel_values": x.flip(2) if flip < 0.5 else x, "labels": self.labels[index]}


def photos(steps: int) -> Built:
    """Transfer learning: a frozen ResNet-18 under a new head."""
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = hf.ResNetForImageClassification(config)
    model.resnet.requires_grad_(False)
    return model, DataLoader(Photos(steps * 32), 32, shuffle=True)


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(8, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(8, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time, self.skip = nn.Linear(1, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.time(t)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + self.skip(x)


class UNet(nn.Module):
    """A denoiser, as in diffusion models."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 3, padding=1)
        self.down = nn.ModuleList([Stage(32, 32), Stage(32, 64)])
        self.middle = Stage(64, 128)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 4, 2, 1) for n in (64, 32))
        self.up = nn.ModuleList(Stage(2 * n, n) for n in (64, 32))

    def forward(self, pixel_values: Tensor, labels: Tensor) -> Batch:
        t, noise = torch.rand(len(labels), 1), torch.randn_like(pixel_values)
        x, skips = self.first(torch.lerp(pixel_values, noise, t[:, :, None, None])), []
        for stage in self.down:
            skips.append(x := stage(x, t))
            x = F.avg_pool2d(x, 2)
        x = self.middle(x, t)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], 1), t)
        return {"loss": F.mse_loss(self.last(x), noise)}


class Rows(Dataset[Batch]):
    """The usual dataset over NumPy arrays: one sample at a time."""

    def __init__(self, count: int, *shape: int) -> None:
        images, labels = fashion_mnist("t10k")
        chosen = torch.arange(count) % len(labels)
        self.x = F.adaptive_avg_pool2d(images[chosen], shape[-2:]).view(-1, *shape).numpy()  # type: ignore[arg-type]
        self.y = labels[chosen].numpy()

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> Batch:
        return {"x": torch.tensor(self.x[index]), "y": torch.tensor(self.y[index])}


class Classifier(nn.Sequential):
    def forward(self, x: Tensor, y: Tensor) -> Batch:  # type: ignore[override]
        return {"loss": F.cross_entropy(super().forward(x), y)}


def tabular(steps: int) -> Built:
    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)]

    model = Classifier(nn.Flatten(), *layer(49, 128), *layer(128, 64), nn.Linear(64, 10))
    return model, DataLoader(Rows(steps * 64, 7, 7), 64, shuffle=True)


class LastState(nn.GRU):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0][:, -1]


def gru(steps: int) -> Built:
    model = Classifier(LastState(8, 64, 2, batch_first=True), nn.Linear(64, 10))
    return model, DataLoader(Rows(steps * 32, 56, 8), 32, shuffle=True)


def tcn(steps: int) -> Built:
    layers: list[nn.Module] = []
    for inputs, gap in ((4, 1), (64, 2), (64, 4), (64, 8)):
        layers += [nn.Conv1d(inputs, 64, 5, padding=2 * gap, dilation=gap), nn.BatchNorm1d(64)]
        layers += [nn.LeakyReLU(), nn.Dropout(0.1)]
    model = Classifier(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10))
    return model, DataLoader(Rows(steps * 32, 4, 196), 32, shuffle=True)


class Burgers(nn.Module):
    """A physics-informed network: its loss holds its own first and second derivatives."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))

    def forward(self, points: Tensor) -> Batch:
        points = points.detach().requires_grad_()
        u = self.net(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        start = self.net(points * torch.tensor([1.0, 0]))[:, 0] + torch.sin(math.pi * points[:, 0])
        residual = u_t + u * u_x - 0.01 / math.pi * u_xx
        return {"loss": residual.square().mean() + start.square().mean()}


def pinn(steps: int) -> Built:
    return Burgers(), [{"points": torch.rand(1024, 2) * 2 - 1} for _ in range(steps)]


class GraphNet(nn.Module):
    """Message passing over one whole graph, by gathering along the edges and adding up."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(49, 64), nn.Linear(64, 64), nn.Linear(64, 10)])

    def forward(self, x: Tensor, edges: Tensor, y: Tensor) -> Batch:
        source, target = edges
        scale = torch.bincount(target, minlength=len(x)).clamp(min=1).rsqrt()
        weight = (scale[source] * scale[target])[:, None]
        for depth, layer in enumerate(self.layers):
            x = layer(F.dropout(F.relu(x), 0.2, self.training) if depth else x)
            x = x + torch.zeros_like(x).index_add_(0, target, x.index_select(0, source) * weight)
        return {"loss": F.cross_entropy(x, y)}


def graph(steps: int) -> Built:
    images, labels = fashion_mnist("t10k")
    x = F.avg_pool2d(images[:5000], 4).flatten(1)
    nearest = torch.cdist(x, x).topk(10, largest=False).indices
    edges = torch.stack([nearest.flatten(), torch.arange(5000).repeat_interleave(10)])
    return GraphNet(), [{"x": x, "edges": edges, "y": labels[:5000]}] * steps


def unet(steps: int) -> Built:
    return UNet(), picture_loader(steps, 16, 32)


def build(name: str, steps: int) -> tuple[nn.Module, torch.optim.Optimizer, Any]:
    torch.manual_seed(0)
    model, loader = globals()[name.replace("-", "_")](steps)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate = 1e-3 if name in GROUPS["small"] else 1e-4
    return model, torch.optim.AdamW(learning, lr=rate), loader


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Any) -> dict[str, Any]:
    """One epoch. Gives each step's loss and the clock at its end."""
    model.train()
    losses, clock = [], []
    for batch in loader:
        optimizer.zero_grad()
        outputs = model(**batch)  # still held during the step, as in most loops
        loss = outputs["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        clock.append(time.perf_counter())
    return {"losses": losses, "clock": clock}
