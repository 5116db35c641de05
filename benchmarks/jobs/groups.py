"""The jobs' names, in the three sets and in the groups that have a geometric mean."""

from __future__ import annotations

from collections.abc import Iterable

TINY = ("regression", "ppo_update", "dqn", "unrolled_cell")
_TEXT = ("bert", "gpt2", "llama-lora", "t5")
_VISION = ("resnet50", "mobilenet", "vit", "unet", "photos")
_SMALL = ("tabular", "pinn", "gru", "tcn", "graph")
WORKLOADS = (*_TEXT, *_VISION, *_SMALL)
_SMALL_LIBRARY = (
    "sb3_ppo", "neural_ode", "tabnet", "pyg_gin", "darts_tft32", "pyro_vae", "gpytorch_svgp",
    "lightning_ae", "keras_cnn",
)  # fmt: skip
_LARGE_LIBRARY = (
    "hf_lora_ckpt", "monai_unet3d", "yolo", "diffusers_unet", "whisper_tiny", "hf_lora_default",
    "sbert",
)  # fmt: skip
LIBRARY = (*_SMALL_LIBRARY, *_LARGE_LIBRARY)

SETS = {"tiny": TINY, "workloads": WORKLOADS, "library": LIBRARY}
JOBS = (*TINY, *WORKLOADS, *LIBRARY)
GROUPS = {
    "tiny": TINY,
    "text": _TEXT,
    "vision": _VISION,
    "large": (*_TEXT, *_VISION),
    # Several processes are judged on these.
    "parallel": ("bert", "gpt2", "resnet50", "mobilenet", "vit", "unet"),
    "small": _SMALL,
    "workloads": WORKLOADS,
    "library-small": _SMALL_LIBRARY,
    "library-large": _LARGE_LIBRARY,
    "library": LIBRARY,
}


def expand(names: Iterable[str]) -> list[str]:
    """The jobs that these jobs and groups stand for, each once."""
    return list(dict.fromkeys(job for name in names for job in GROUPS.get(name, [name])))
