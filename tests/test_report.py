import json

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
    applied={"fused": "fused steps for Adam"},
    skipped={"loader": "<lambda> & co"},
    models={"Net": ModelCalls(9, 1, 64, 32, "a batch of one")},
    seconds=1.234,
)


def test_the_text_has_a_line_for_each_worker_pass_and_model():
    assert str(REPORT).splitlines() == [
        "nano_accel",
        "  mode      split, 2 processes over shared memory",
        "  worker 0  pinned to cores [0, 1]",
        "  worker 1  pinned to cores [2, 3]",
        "  threads   2 in worker 0",
        "  applied   fused: fused steps for Adam",
        "  skipped   loader: <lambda> & co",
        "  model     Net: 9 calls shared, 1 whole; at most 32 of 64 rows in a worker; "
        "a batch of one",
        "  time      1.23 s",
    ]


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
