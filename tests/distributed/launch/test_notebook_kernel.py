"""One real kernel, whose cells the tests run in turn."""

import json
import textwrap
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.util import run_sync

START = f"""
import os, signal, sys, time
sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[2:4]]}
import torch
from nano_accel import accelerate, all_gather, barrier, is_main
from every_worker import in_workers
torch.ones(500, 500) @ torch.ones(500, 500);
"""


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(textwrap.dedent(source)))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def text(self, source, stream="stdout"):
        outputs = self.run(source)
        assert [each for each in outputs if each.output_type == "error"] == []
        return "".join(each.text for each in outputs if each.get("name") == stream)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    sockets = str(tmp_path_factory.mktemp("kernel") / "socket")
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=120, allow_errors=True)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", sockets
    client.reset_execution_trackers()
    with client.setup_kernel(cleanup_kc=True):
        notebook = Notebook(client)
        notebook.text(START)
        yield notebook


def test_a_class_from_a_cell_trains_and_an_edited_cell_takes_effect(notebook):
    cell = """
        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * {}
        model = Net(1, 1)
    """
    notebook.text(cell.format(2))
    notebook.text("""
        @in_workers
        def train():
            model(torch.ones(4, 1)).sum().backward()
            return model
    """)
    call = "print(train() is model, model.bias.grad.item())"
    assert notebook.text(call) == "True 8.0\n"
    notebook.text(cell.format(3))
    assert notebook.text(call) == "True 12.0\n"


def test_output_and_progress_bars_appear_once_and_live_in_their_cell(notebook):
    outputs = notebook.run("""
        from tqdm.auto import tqdm
        from tqdm.notebook import trange

        @in_workers
        def talk():
            print("first", flush=True)
            list(tqdm(range(3), mininterval=60))
            list(trange(4, mininterval=60))
            print("second")

        talk()
    """)
    assert [each.text for each in outputs if each.get("name") == "stdout"] == [
        "first\n",
        "second\n",
    ]
    bars = "".join(each.text for each in outputs if each.get("name") == "stderr")
    assert (bars.count("3/3"), bars.count("4/4")) == (1, 1)


def test_an_error_shows_the_cells_own_line(notebook):
    notebook.text("def fail():\n    return {}['a missing key']")
    (error,) = notebook.run("in_workers(fail)()")
    assert error.ename == "KeyError" and "return {}['a missing key']" in "".join(error.traceback)


def test_an_interrupt_keeps_the_training_so_far(notebook):
    (error,) = notebook.run("""
        steps = []

        @in_workers
        def train_for_ever(kernel):
            while True:
                steps.append(1)
                if len(steps) == 5 and is_main():
                    os.killpg(kernel, signal.SIGINT)  # what the interrupt button does
                barrier()

        train_for_ever(os.getpid())
    """)
    assert error.ename == "KeyboardInterrupt"
    assert notebook.text("print(len(steps) >= 5)") == "True\n"


def test_a_cell_is_accelerated_and_its_report_draws_a_bar(notebook):
    (shown,) = notebook.run("""
        with accelerate(precision=64) as report:
            layer = torch.nn.Linear(4, 4)
            optimizer = torch.optim.Adam(layer.parameters())
            (output := layer(torch.ones(4))).sum().backward()
            optimizer.step()
        report
    """)
    assert 'title="forward' in shown.data["text/html"]
    assert notebook.text("print(output.dtype, report.steps)") == "torch.float64 1\n"


def test_compare_and_a_model_made_inside_work_in_a_cell(notebook):
    printed = notebook.text("""
        from nano_accel import compare

        def main():
            layer = torch.nn.Linear(4, 4)
            optimizer = torch.optim.Adam(layer.parameters())
            while True:
                layer(torch.ones(4)).sum().backward()
                optimizer.step()

        print(compare(main).report.uses)
    """)
    assert "times as fast" in printed and "'fused': 10" in printed


def test_no_worker_is_left_after_a_restart(notebook, survivors):
    pids = json.loads(notebook.text("print(in_workers(lambda: all_gather(os.getpid()))())"))
    run_sync(notebook.client.km.restart_kernel)(now=True)
    assert survivors(pids) == []
