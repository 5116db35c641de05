"""Decides which checkpoint a run starts from, and loads it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nano_accel import ConfigError, NanoAccelWarning, checkpoint
from nano_accel.runner.callbacks import Run
from nano_accel.runner.folder import Folder, on_main, step_of
from nano_accel.runner.options import Settings


def restore(
    settings: Settings, folder: Folder | None, run: Run, generators: checkpoint.RandomState | None
) -> tuple[Path | None, dict[str, Any]]:
    """The file that was loaded, and what it holds besides. A pretrained one holds nothing.

    Evaluation gives no `generators`, and takes the weights alone.
    """
    source, weights_only = settings.checkpoint_path, generators is None

    def load(path: Path) -> dict[str, Any]:
        if weights_only:
            checkpoint.load_weights(path, run.model)
            return {"global_step": step_of(path) or _step_in(path)}
        objects = {"model": run.model, "optimizer": run.optimizer, "scheduler": run.scheduler}
        return checkpoint.load(path, **objects, generators=generators)

    def load_if_ours(path: Path) -> dict[str, Any] | None:
        # Started from the same file, it is this command's own checkpoint, and a later one.
        is_ours = source is None or checkpoint.load(path).get("origin") == str(source)
        return load(path) if is_ours else None

    if folder is not None and settings.autoload_last_checkpoint:
        path, contents = _newest(folder, load_if_ours)
        if contents is not None:
            return path, contents
    if source is None:
        return None, {}
    if not on_main(source.is_file):
        raise ConfigError(f"checkpoint_path: there is no file {source}.\nGive a checkpoint's path.")
    if not settings.is_pretrained_checkpoint:
        return source, load(source) | {"origin": str(source)}
    if folder and not weights_only and source.parent == folder.path and step_of(source):
        raise ConfigError(
            f"The pretrained {source.name} is in model_dir, where the new run would replace it.\n"
            "Give the new run another model_dir."
        )
    checkpoint.load_weights(source, run.model)
    return source, {"origin": str(source)}


def _step_in(path: Path) -> int | None:
    try:
        return checkpoint.load(path).get("global_step")
    except checkpoint.CheckpointError:  # a plain state dict
        return None


def _newest(folder: Folder, load: Callable[[Path], Any]) -> tuple[Path | None, Any]:
    while paths := on_main(folder.checkpoints):
        try:
            return paths[0], load(paths[0])
        except FileNotFoundError:
            # A run that is training may have pruned it. Otherwise it is a link to a missing disk.
            if paths[0] in on_main(folder.checkpoints):
                raise
        except checkpoint.DamagedError as error:
            folder.damaged.add(paths[0])
            warnings.warn(
                f"{error} The file is kept, and the checkpoint before it is taken if there is one.",
                NanoAccelWarning,
                stacklevel=2,
            )
    return None, None
