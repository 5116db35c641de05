import ast
import itertools
import json
import os
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import nano_accel
from nano_accel import ConfigError, Runner
from tests.runner import runs


class Misspelt:
    def on_train_batch_ended(self, run): ...


class Stream(IterableDataset):
    def __init__(self, endless):
        self.endless = endless

    def __iter__(self):
        return itertools.repeat(1, 10**12 * self.endless)


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"max_step": 1}, "Did you mean 'max_steps'"),
        ({"num_proceses": 2}, "Did you mean 'num_processes'"),
        ({"num_processes": 0}, "num_processes is 0"),
        ({"num_epochs": 1, "max_steps": 1}, "num_epochs and max_steps conflict"),
        ({"max_gradient_norm": 1, "max_gradient_value": 1}, "conflict"),
        ({"max_steps": 0}, "max_steps: 0 is not allowed"),
        ({"max_steps": 1.5}, "whole number"),
        ({"max_steps": True}, "whole number"),
        ({"max_gradient_norm": 0}, "above 0"),
        ({"loss_scaling_factor": "dinamic"}, "'dynamic'"),
        ({"checkpoint_steps": 5}, "checkpoint_steps needs model_dir"),
        ({"is_pretrained_checkpoint": True}, "needs checkpoint_path"),
        ({"model_dir": 3}, "a path"),
        ({"model_dir": "s3://bucket"}, "mounted"),
        ({"progress": "sometimes"}, "true or false"),
        ({"hooks": [Misspelt()]}, "Did you mean 'on_train_batch_end'"),
        ({"hooks": [runs.StopAt]}, "an object with"),
        ({"hooks": [print]}, "an object with"),
    ],
)
def test_a_bad_setting_is_refused_at_once(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        runs.runner(runs.build(), **keys)


def test_objects_that_do_not_belong_together_are_refused():
    run, other = runs.build(), runs.build()
    for objects, cause in [
        ((run.optimizer, run.model, runs.step), "where the model belongs"),
        ((run.model, run.optimizer, run.loader), "where the step function belongs"),
        ((run.model, other.optimizer, runs.step), "none of the model's parameters"),
        ((run.model, run.optimizer, runs.step, other.scheduler), "another optimizer"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Runner(*objects, max_steps=1)


GOOD = object()


@pytest.mark.parametrize(
    "keys, loader, eval_loader, cause",
    [
        ({}, GOOD, GOOD, "exactly one of"),
        ({"max_steps": 1}, [], GOOD, "training loader is empty"),
        ({"max_steps": 1}, DataLoader([1], 2, drop_last=True), GOOD, "training loader is empty"),
        ({"max_steps": 1}, DataLoader(Stream(False)), GOOD, "training loader is empty"),
        ({"max_steps": 1}, GOOD, [], "evaluation loader is empty"),
        ({"max_steps": 1, "eval_steps": 1}, GOOD, Stream(False), "evaluation loader is empty"),
        ({"num_epochs": 1}, DataLoader(Stream(True)), GOOD, "endless.*\n.*steps_per_epoch"),
        ({"num_epochs": 1}, GOOD, DataLoader(Stream(True)), "endless.*\n.*eval_steps"),
        ({"max_steps": 1}, None, GOOD, "is a NoneType"),
        ({"max_steps": 1, "model_dir": __file__}, GOOD, GOOD, "can't be written: it is a file"),
        ({"max_steps": 1, "model_dir": "/proc/run"}, GOOD, GOOD, "can't be written"),
        ({"max_steps": 1, "checkpoint_path": "absent.pt"}, GOOD, GOOD, "no file .*absent.pt"),
    ],
)
def test_what_can_not_work_is_refused_before_the_first_step(keys, loader, eval_loader, cause):
    run = runs.build()
    loaders = [run.loader if each is GOOD else each for each in (loader, eval_loader)]
    with pytest.raises(ConfigError, match=cause):
        runs.runner(run, **keys).train_and_eval(*loaders)
    assert not run.optimizer.state


def test_state_that_can_not_be_saved_is_refused_before_the_first_step(tmp_path):
    run = runs.build()
    run.scheduler.extra = object()
    with pytest.raises(nano_accel.checkpoint.CheckpointError, match=r"scheduler\['extra'\]"):
        runs.runner(run, max_steps=3, model_dir=tmp_path).train(run.loader)
    assert not run.optimizer.state


@pytest.mark.parametrize(
    "step, cause",
    [
        (lambda model, batch: None, "gave nothing"),
        (lambda model, batch: model(batch[0]), r"shape \(4, 3\)"),
        (lambda model, batch: (model(batch[0]).sum(), 1), "gave a tuple"),
        (lambda model, batch: model(batch[0]).sum().item(), "no loss that has a gradient"),
        (lambda model, batch: {"cost": model(batch[0]).sum()}, "no loss"),
    ],
)
def test_a_step_that_gives_no_loss_is_told_what_to_give(step, cause):
    run = runs.build()
    with pytest.raises(ConfigError, match=cause):
        runs.runner(run, step, max_steps=1).train(run.loader)


def test_an_iterator_that_runs_dry_saves_first(tmp_path):
    run = runs.build()
    with pytest.raises(ConfigError, match="used up after step 6"):
        runs.runner(run, num_epochs=2, model_dir=tmp_path).train(iter(run.loader))
    assert runs.saved_steps(tmp_path) == [6]


def from_config(source, **overrides):
    run = runs.build()
    runner = Runner.from_config(source, run.model, run.optimizer, runs.step, **overrides)
    return runner.train(run.loader).steps, runner.report


def test_yaml_json_and_a_dict_give_the_same_keys(tmp_path):
    keys = {"max_steps": 3, "max_gradient_norm": 1e-3, "sparsity": {"sparsity": 0.5}}
    (tmp_path / "a.json").write_text(json.dumps(keys))
    (tmp_path / "a.yaml").write_text("max_steps: 3\nmax_gradient_norm: 1e-3\nsparsity: 0.5\n")
    for source in (keys, tmp_path / "a.json", str(tmp_path / "a.yaml")):
        steps, report = from_config(source)
        assert steps == [1, 2, 3] and "sparsity" in report.applied
    steps, report = from_config(keys, num_steps=2, sparsity=None)
    assert steps == [1, 2] and "sparsity" not in report.applied


def test_a_flag_in_quotes_is_read_like_a_key_in_quotes(tmp_path):
    keys = {"max_steps": "2", "num_processes": "1", "timeout": "1e3", "channels_last": "False"}
    from_config({**keys, "shard_embeddings": "no", "model_dir": tmp_path})
    text = (tmp_path / "resolved_settings.yaml").read_text()
    assert text.endswith(
        "num_processes: 1\ntimeout: 1000.0\nchannels_last: false\nshard_embeddings: false\n"
    )


@pytest.mark.parametrize("line", ["log_steps: often", "precision: 8", "sparsity: {algoritm: set}"])
def test_an_error_names_the_file(tmp_path, line):
    (tmp_path / "a.yaml").write_text(f"max_steps: 3\n{line}\n")
    with pytest.raises(ConfigError, match=f"a.yaml: {line.split(':')[0]}"):
        from_config(tmp_path / "a.yaml")


def test_the_resolved_settings_can_run_the_run_again(tmp_path):
    keys = {"model_dir": os.fspath(tmp_path), "precision": torch.float64, "sparsity": runs.RIGL}
    from_config({"num_steps": 2, "hooks": [runs.StopAt(9)], **keys})
    text = (tmp_path / "resolved_settings.yaml").read_text()
    assert "log_steps: 50" in text and "# hooks: StopAt" in text
    steps, report = from_config(tmp_path / "resolved_settings.yaml")
    assert steps == [3, 4] and {"precision", "sparsity"} <= report.applied.keys()


def test_a_flag_takes_a_whole_number_with_a_point_as_the_runners_keys_do():
    assert from_config({"num_steps": 2.0, "num_processes": 1.0})[0] == [1, 2]


def test_the_runner_imports_only_public_names_and_the_shared_parts():
    shared = (
        "runner|config.(?:reader|validator)|system.(?:random_state|operating_system)|optim.scaler"
    )
    allowed = rf"nano_accel\.((?:{shared})\b.*|checkpoint\.(\w+)|(\w+))"
    for path in Path(nano_accel.runner.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nano_accel"):
                for name in node.names:
                    match = re.fullmatch(allowed, f"{node.module}.{name.name}")
                    assert match, (path, node.module)
                    assert match[2] in (None, *nano_accel.checkpoint.__all__)
                    assert match[3] in (None, *nano_accel.__all__)
