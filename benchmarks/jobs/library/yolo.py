"""Ultralytics: YOLO11n from its yaml, on four made-up 640x640 images."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib import font_manager
from PIL import Image, ImageDraw

from benchmarks.jobs.library import require_no_network

require_no_network()
# It must outlast the forks. The benchmark gives the job a TMPDIR, and removes that.
ROOT = Path(tempfile.mkdtemp())
os.environ.update(YOLO_CONFIG_DIR=str(ROOT), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

from ultralytics import YOLO, settings  # noqa: E402  (it reads the variables)
from ultralytics.utils import USER_CONFIG_DIR  # noqa: E402


def draw(number: int, random: np.random.Generator) -> None:
    image, lines = Image.fromarray(random.integers(0, 90, (640, 640, 3), np.uint8)), []
    for kind in random.integers(0, 2, 4):
        (x, y), side = random.uniform(0.2, 0.8, 2), random.uniform(0.1, 0.3)
        box = [640 * v for v in (x - side / 2, y - side / 2, x + side / 2, y + side / 2)]
        pen = ImageDraw.Draw(image)
        (pen.ellipse if kind else pen.rectangle)(box, fill="yellow" if kind else "red")
        lines.append(f"{kind} {x} {y} {side} {side}")
    image.save(ROOT / f"images/{number}.jpg")
    (ROOT / f"labels/{number}.txt").write_text("\n".join(lines))


def write_data_set() -> Path:
    for part in "images", "labels":
        (ROOT / part).mkdir()
    random, description = np.random.default_rng(0), ROOT / "data.yaml"
    for number in range(4):
        draw(number, random)
    description.write_text(f"path: {ROOT}\ntrain: images\nval: images\nnames: [square, disc]\n")
    return description


settings.update({k: False for k in ("sync", "hub", "tensorboard", "raytune") if k in settings})
# Without a font of this name, it would download one.
shutil.copy(font_manager.findfont("DejaVu Sans"), USER_CONFIG_DIR / "Arial.ttf")
DATA = write_data_set()


def train() -> list[float]:
    torch.manual_seed(0)
    model, losses = YOLO("yolo11n.yaml"), []
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    model.train(
        data=str(DATA), epochs=4, imgsz=640, device="cpu", plots=False, val=False,
        project=str(ROOT / "runs"), seed=0, verbose=False,
    )  # fmt: skip
    return losses
