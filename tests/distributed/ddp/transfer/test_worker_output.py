"""Printing, logging, warnings and files: once, as from one process."""

import io
import logging
import os
import sys
import time
import traceback
import warnings

import pytest
import torch
from every_worker import in_workers
from tqdm import tqdm

from nano_accel import NanoAccelWarning, all_gather, barrier, is_main, rank
from nano_accel.distributed.ddp.transfer.files import Files


def test_printing_appears_once_and_in_order(capsys):
    @in_workers
    def talk(stream=sys.stderr):
        print("from", rank(), "é")
        print("problem", file=stream)
        sys.stdout.buffer.write(b"bytes\n")

    talk()
    assert capsys.readouterr() == ("from 0 é\nbytes\n", "problem\n")


def test_output_is_live(tmp_path, monkeypatch):
    class Answering(io.StringIO):
        def write(self, text):
            (tmp_path / "seen").touch()

    @in_workers
    def wait_to_be_seen():
        print("hello")
        deadline = time.monotonic() + 10
        while not (tmp_path / "seen").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return (tmp_path / "seen").exists()

    monkeypatch.setattr(sys, "stdout", Answering())
    assert wait_to_be_seen()


def test_native_output_appears_once(capfd):
    in_workers(lambda: os.write(1, b"native\n") and None)()
    assert capfd.readouterr().out == "native\n"


def test_log_records_reach_the_callers_handlers_at_the_callers_levels(caplog):
    @in_workers
    def log():
        logger = logging.getLogger("training")
        logger.debug("hidden")
        logger.info("loss %.1f", 0.25, extra={"step": 3})
        try:
            raise KeyError("lost")
        except KeyError:
            logger.exception("failed")

    with caplog.at_level(logging.INFO, "training"):
        log()
    assert caplog.messages == ["loss 0.2", "failed"] and caplog.records[0].step == 3
    assert "KeyError: 'lost'" in caplog.text


@pytest.mark.filterwarnings("error")
def test_a_log_file_that_the_function_opens_is_written_by_worker_0(tmp_path):
    @in_workers
    def log():
        handler, logger = logging.FileHandler(tmp_path / "log", "w"), logging.getLogger("filed")
        logger.addHandler(handler)
        logger.warning("from %d", rank())
        logger.removeHandler(handler)
        handler.close()

    log()
    assert (tmp_path / "log").read_text() == "from 0\n"


def test_warnings_are_issued_in_the_caller_under_its_filters():
    class Odd(UserWarning):
        pass

    warn = in_workers(lambda model: warnings.warn("careful", Odd, stacklevel=1))
    model = torch.nn.Linear(1, 1)
    with pytest.warns(Odd, match="careful") as caught:
        warn(model)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="default", record=True) as shown:
        warn(model), warn(model)
    assert len(shown) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(Odd):
        warn(model)


def test_a_progress_bar_is_drawn_once(capsys):
    in_workers(lambda: list(tqdm(range(3), desc="inside", mininterval=60)))()
    assert capsys.readouterr().err.count("3/3") == 1


def test_the_callers_own_progress_bar_moves():
    bar = tqdm([1, 2, 3], file=io.StringIO())
    assert in_workers(lambda bar: (sum(bar), len(bar)))(bar) == (6, 3)
    assert bar.n == 3


def test_the_callers_tensorboard_writer_gets_each_value_once():
    class SummaryWriter:
        def __init__(self):
            self.log_dir, self.file, self.scalars = "runs", sys.stdin, []

        def add_scalar(self, tag, value, step=None):
            self.scalars.append((tag, value.item(), step))

    @in_workers
    def train(writer):
        writer.add_scalar("loss", torch.tensor(0.5, requires_grad=True) * 2, step=rank())
        return writer.log_dir

    writer = SummaryWriter()
    assert train(writer) == "runs" and writer.scalars == [("loss", 1.0, 0)]


def test_only_worker_0_writes_tensorboard_event_files(tmp_path):
    in_workers(lambda: (tmp_path / f"events.out.tfevents.{rank()}").write_bytes(b"event"))()
    assert os.listdir(tmp_path) == ["events.out.tfevents.0"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("late", [0, 1])
def test_of_a_save_by_all_worker_0s_is_kept_and_every_worker_can_load_it(tmp_path, late):
    @in_workers
    def save(path):
        loaded = []
        for epoch in range(3):
            time.sleep(0.05 * (rank() == late))
            torch.save({"epoch": epoch, "rank": rank()}, path)
            loaded.append(torch.load(path)["epoch"])
            barrier()
        return all_gather(loaded)

    assert save(tmp_path / "model.pt") == [[0, 1, 2]] * 2
    assert torch.load(tmp_path / "model.pt") == {"epoch": 2, "rank": 0}
    assert os.listdir(tmp_path) == ["model.pt"]


def test_saves_that_only_some_workers_make_are_written_as_asked(tmp_path):
    @in_workers
    def save():
        torch.save(rank(), tmp_path / f"rank{rank()}.pt")
        for turn in (0, 0, 1):
            if rank() == turn:
                torch.save(turn, tmp_path / "turns.pt")
            barrier()
        torch.save(rank(), buffer := io.BytesIO())
        return all_gather(torch.load(io.BytesIO(buffer.getvalue())))

    assert save() == [0, 1]
    assert [torch.load(tmp_path / f"{n}.pt") for n in ("rank0", "rank1", "turns")] == [0, 1, 1]


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    torch.save("old", tmp_path / "model.pt")
    with pytest.raises(TypeError, match="pickle"):
        in_workers(lambda: torch.save((x for x in ()), tmp_path / "model.pt"))()
    assert torch.load(tmp_path / "model.pt") == "old" and os.listdir(tmp_path) == ["model.pt"]


def test_a_file_that_two_workers_write_is_named_in_one_warning(tmp_path):
    @in_workers
    def write(model):
        (tmp_path / "results.csv").write_text("1")
        if is_main():
            (tmp_path / "guarded.csv").write_text("1")

    with pytest.warns(NanoAccelWarning, match=r"results\.csv.*is_main\(\)") as caught:
        write(torch.nn.Linear(1, 1))
    assert len(caught) == 1 and "guarded" not in str(caught[0].message)


def save_and_rename(folder):
    torch.save(1, folder / "draft.pt")
    barrier()
    os.replace(folder / "draft.pt", folder / "model.pt")


def save_in_a_removed_folder(folder):
    if is_main():
        folder.rmdir()
    barrier()
    torch.save(1, folder / "model.pt")


def remove_with_an_error_of_its_own(folder):
    try:
        folder.rmdir()
    except OSError as error:
        raise LookupError("no run") from error


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (save_and_rename, FileNotFoundError),
        (lambda folder: (folder / "run").mkdir(), FileExistsError),
        (save_in_a_removed_folder, RuntimeError),
        (remove_with_an_error_of_its_own, LookupError),
    ],
)
def test_a_file_error_keeps_its_type_and_names_is_main(tmp_path, change, kind):
    with pytest.raises(kind) as caught:
        in_workers(change)(tmp_path)
    assert "".join(traceback.format_exception(caught.value)).count("nano_accel.is_main()") == 1


def test_a_rank_that_a_launcher_has_started_names_is_main_too(tmp_path):
    watching = Files(transport=None, ledger=-1).watching(set(), alike=True)
    with pytest.raises(FileExistsError, match=r"is_main\(\)"), watching:
        tmp_path.mkdir()


@pytest.mark.parametrize("kind", [RuntimeError, ConnectionResetError])
def test_other_errors_say_nothing_of_files(kind):
    def fail():
        raise kind("planned")

    with pytest.raises(kind) as caught:
        in_workers(fail)()
    assert not hasattr(caught.value, "__notes__")
