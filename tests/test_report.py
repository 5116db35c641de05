import dataclasses
import inspect
import json
import re

import forcing
import pytest
import torch
from torch import nn

from nano_accel import Report, accelerate
from nano_accel.passes.built_in import BUILT_IN
from nano_accel.report import SPLIT, ModelCalls

REPORT = Report(
    mode=SPLIT,
    num_processes=2,
    exchange="shared memory",
    cores=[[0, 1], [2, 3]],
    pinned=True,
    threads=2,
    applied={"fused": "fused steps for Adam", "matmul": "on", "timing": "on"},
    skipped={"loader": "no DataLoader was read"},
    models={"Net": ModelCalls(9, 1, 64, 32, "<lambda> & co")},
    seconds=1.234,
    steps=10,
    spent=Report().spent | {"data": 0.2, "forward": 0.3, "backward": 0.5, "tuning": 0.2},
    operators={"matmul": 20},
    in_kernels=0.4,
    advice=["fewer processes"],
)


def test_the_text_says_what_ran_and_not_what_was_skipped():
    assert str(REPORT).splitlines() == [
        "nano_accel",
        "  mode      split, 2 processes over shared memory, 2 threads each, "
        "pinned to cores 0-1 | 2-3",
        "  operators matmul: 50% of the model's time",
        "  applied   fused",
        "  model     Net: 9 calls shared, 1 whole; at most 32 of 64 rows in a worker; "
        "<lambda> & co",
        "  time      1.23 s, 0.20 of them tuning",
        "  step      100.00 ms, mean of 10: data 20%, forward 30%, backward 50%",
        "  try       fewer processes",
    ]


def test_the_text_fits_in_15_lines():
    many = dataclasses.replace(
        REPORT,
        cores=[[core] for core in range(256)],
        models={str(number): ModelCalls(reason="why\nhow") for number in range(50)},
        failed={"linear": "an\nerror"},
        advice=["one", "two", "three"],
    )
    lines = str(many).splitlines()
    assert len(lines) == 15 and max(map(len, lines)) < 180
    assert "our linear" in str(many) and "more, in the report's fields" in str(many)


def test_a_notebook_gets_the_step_as_a_bar():
    widths = re.findall(r'title="(\w+).*?width:([\d.]+)%', REPORT._repr_html_())
    assert widths == [("data", "20.0"), ("forward", "30.0"), ("backward", "50.0")]


@pytest.mark.usefixtures("kernels")
def test_an_mlps_report_names_only_its_own_operators():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    fast = accelerate(lambda: model(torch.ones(64, 64)).sum().backward())
    with forcing.forced("first"):
        fast()
    assert not {"attention", "gelu", "convolution", "channels_last"} & set(fast.report.applied)
    assert "matmul" in fast.report.operators and "skipped" not in str(fast.report)
    assert 0 < fast.report.in_kernels < fast.report.spent["forward"] + fast.report.spent["backward"]


def test_the_html_is_a_table_with_its_text_escaped():
    html = REPORT._repr_html_()
    assert html.startswith("<table>")
    assert "&lt;lambda&gt; &amp; co" in html


def test_the_dict_survives_json():
    assert json.loads(json.dumps(REPORT.to_dict())) == REPORT.to_dict()
    assert REPORT.to_dict()["models"]["Net"]["shared"] == 9


def test_a_call_accounts_for_every_pass_once():
    fast = accelerate(lambda: None)
    assert "not called yet" in str(fast.report)
    fast()
    named = [*fast.report.applied, *fast.report.skipped]
    assert sorted(named) == sorted(each.name for each in BUILT_IN)


@pytest.mark.usefixtures("kernels")
def test_it_names_the_lines_at_which_the_record_is_cut():
    class Model(nn.Linear):
        def forward(self, x):
            for _ in range(3):
                x = super().forward(x).tanh()
                self.largest, self.line = x.max().item(), inspect.currentframe().f_lineno
            return super().forward(x).tanh()

    fast = accelerate(lambda: model(torch.ones(512, 256)))
    model = Model(256, 256)
    fast()
    assert fast.report.cuts == {f"{__file__}:{model.line}": 3}
    assert f"test_report.py:{model.line} (3 times)" in str(fast.report)
