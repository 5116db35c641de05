import pytest
import torch
from torch import nn

from nano_accel import ConfigError, NanoAccelWarning, accelerate, sparse
from nano_accel.config.validator import Setting
from nano_accel.sparse import schedules


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        ({"type": "constant", "value": 0.4}, [0.4] * 5),
        ({"type": "linear", "init": 0.1, "slope": 0.008}, [0.1, 0.3, 0.5, 0.9, 1]),
        (
            {"type": "exp", "init": 0, "gamma": -0.01, "final": 0.9},
            [0, 0.199079, 0.354122, 0.568908, 0.778198],
        ),
        ({"type": "exp", "init": 0, "gamma": -1}, [0, 1, 1, 1, 1]),
        (
            {"type": "power", "init": 0.3, "beta": 0.99},
            [0.3, 0.233346, 0.181502, 0.10981, 0.040194],
        ),
        ({"type": "power", "init": 0.3, "beta": 100}, [0.3, 1, 1, 1, 1]),
        ({"type": "cosine", "init": 0.3, "half_period": 100}, [0.3, 0.256066, 0.15, 0, 0.3]),
        ({"type": "cycling", "values": [0.1, 0.2, 0.3]}, [0.1, 0.2, 0.3, 0.2, 0.3]),
        (
            {"type": "cubic", "init": 0, "final": 0.9, "steps": 100},
            [0, 0.5203125, 0.7875, 0.9, 0.9],
        ),
        (lambda t: t / 400, [0, 0.0625, 0.125, 0.25, 0.5]),
    ],
)
def test_schedules(schedule, values):
    at = schedules.parse(Setting(schedule, "test"))
    assert [at(t) for t in (0, 25, 50, 100, 200)] == pytest.approx(values, abs=1e-6)


def test_stop_is_exclusive():
    steps = schedules.update_steps(Setting({"freq": 3, "start": 2, "stop": 11}, "test"))
    assert list(steps) == [2, 5, 8]


def masks_after_training(config):
    torch.manual_seed(0)
    model = nn.Linear(10, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparse.configure(config).attach(model, optimizer)
    for _ in range(4):
        model(torch.randn(3, 10)).sum().backward()
        optimizer.step()
    return model.weight_mask


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.yaml", "algorithm: rigl\nsparsity: 0.9\nupdate: {freq: 2}", "utf-8"),
        ("a.YML", 'Algorithm: RigL\r\nSPARSITY: "90%"\r\nUpdate:\r\n  Freq: 2\r\n', "utf-8-sig"),
        ("a.yaml", "- algorithm: RIGL\n  sparsity: 9e-1\n  update: {freq: 2, stop: 1e3}", "utf-16"),
        ("a.yaml", "sparsity:\n  algorithm: rigl\n  sparsity: .9\n  update: {freq: 2}", "utf-8"),
        ("a.yaml", "sparsity:\n- algorithm: rigl\n  sparsity: .9\n  update: {freq: 2}", "utf-8"),
        ("a.json", '{"algorithm": "rigl", "schedule": "90 %", "update": {"freq": "2"}}', "utf-16"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_masks(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    expected = masks_after_training({"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 2}})
    assert torch.equal(masks_after_training(tmp_path / name), expected)
    assert torch.equal(masks_after_training(str(tmp_path / name)), expected)


def test_a_percentage_is_no_path():
    assert masks_after_training("90%").sum() == 10


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sparsty: 0.9", "Did you mean 'sparsity'"),
        ("algorithm: rgil\nsparsity: 0.9", "algorithm: .* Did you mean 'rigl'"),
        ("sparsity: 90", "sparsity: 90 is not allowed"),
        ("sparsity: 1", "every weight"),
        ("algorithm: gmp", "'sparsity' is missing"),
        ("sparsity: 0.9\nschedule: 0.9", "two names"),
        ("sparsity: 0.9\nupdate: {freq: 2}", "update: Static has no use"),
        ("schedule: {type: linear, init: 0, slope: 1}", "follow no schedule"),
        ("algorithm: gmp\nschedule: {init: 0, slope: 1}", "schedule: 'type' is missing"),
        ("algorithm: gmp\nschedule: {type: cubic, init: 0, final: 1}", "'steps' is missing"),
        ("algorithm: set\nsparsity: 0.9\nupdate: {freq: 0}", "update.freq: 0 is not allowed"),
        ("algorithm: set\nsparsity: 0.9\nupdate: {freq: 2, steps: [1]}", "Leave out freq"),
        ("pattern: 2:4\nsparsity: 0.9", "the pattern's sparsity is 0.5"),
        ("pattern: 4:2", "pattern: '4:2' is not allowed"),
        ("- sparsity: 0.5\n- sparsity: 0.5\n  param_filter: 3", r"\[1\].param_filter: 3 is not"),
        ("[]", "one entry or more"),
    ],
)
def test_a_bad_config_is_refused_when_the_decorator_is_applied(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"(?s)bad.yaml: .*{cause}"):
        accelerate(sparsity=tmp_path / "bad.yaml")


@pytest.mark.parametrize("config", [True, -0.1, 1, float("nan"), sparse.GMP, object(), "no.yaml"])
def test_a_bad_flag_is_refused(config):
    with pytest.raises(ConfigError):
        accelerate(sparsity=config)


def zoo():
    layers = {
        "tokens": nn.Embedding(4, 4),
        "tied": nn.Linear(4, 4),
        "scale": nn.LayerNorm((4, 4)),
        "pos_embed": nn.Linear(4, 4),
        "lm_head": nn.Linear(4, 4),
        "normal": nn.Linear(4, 4),
        "conv": nn.Conv1d(4, 4, 1),
        "kept": nn.Sequential(nn.Linear(4, 4)),
        "own": nn.Linear(4, 4),
    }
    layers["tied"].weight = layers["tokens"].weight
    layers["kept"].requires_dense = layers["own"].weight.requires_dense = True
    return nn.ModuleDict(layers)


def actual(config):
    algorithm = sparse.configure(config)
    algorithm.attach(zoo())
    return {row.name: row.actual for row in algorithm.summary().rows}


def test_the_default_filter_goes_by_type_and_by_name():
    assert actual(0.5) == {"normal.weight": 0.5, "conv.weight": 0.5}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_stays_dense_since_an_empty_row_gives_nan(normed):
    model = nn.Sequential(normed(nn.Linear(2, 8)), nn.Linear(8, 5))
    with pytest.warns(NanoAccelWarning, match="stays dense: under weight_norm"):
        model.apply(algorithm := sparse.Static(0.9))
    assert [row.name for row in algorithm.summary()] == ["1.weight"]
    assert model(torch.ones(2)).isfinite().all()


def test_in_a_group_the_first_match_wins():
    group = [
        {"sparsity": 0.25, "param_filter": ["conv.*", "own.weight", "kept.*"]},
        sparse.GMP(0.75, param_filter=lambda name, parameter: name == "tied.weight"),
        0.5,
    ]
    expected = {"conv.weight": 0.25, "conv.bias": 0.25, "tokens.weight": 0.75, "normal.weight": 0.5}
    assert actual(group) == expected


def test_sparsity_may_map_globs_to_schedules():
    by_glob = {"conv.*": {"type": "linear", "init": 0.25, "slope": 0}, "*": "75%"}
    expected = {"normal.weight": 0.75, "conv.weight": 0.25}
    assert actual({"algorithm": "gmp", "sparsity": by_glob}) == expected


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"sparsity": 0.5, "param_filter": "cnov.*"}, "matches no parameter"),
        ({"sparsity": {"cnov.*": 0.5, "*": 0.5}}, r"matches no parameter .* \['cnov"),
        ({"pattern": "1:3"}, "stays dense|matches no parameter"),
    ],
)
def test_what_is_not_masked_is_warned_of(config, warning):
    with pytest.warns(NanoAccelWarning, match=warning):
        actual(config)
