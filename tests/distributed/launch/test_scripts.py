"""Whole scripts, without a `__main__` guard, in their own interpreters."""

import json
import os
import signal
import time

import pytest
from every_worker import in_workers

import nano_accel


@pytest.mark.parametrize("backend", ["subprocess", "spawn"])
def test_a_script_runs_once_saves_its_own_classes_and_leaves_no_worker(
    start_script, survivors, backend
):
    script = start_script(f"""
        import os, torch, nano_accel
        from torch.utils.data import DataLoader
        print("top level")

        def squash(x):
            return x.tanh()

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.activation = squash

        model, loader, epochs = Net(), DataLoader(range(4), num_workers=1), 0

        @nano_accel.accelerate(num_processes=2, auto_lr=True, distributed_backend={backend!r})
        def train():
            global epochs, made
            epochs, made = epochs + 1, len(list(loader))
            torch.save(model, "model.pt")
            assert type(torch.load("model.pt", weights_only=False)) is Net
            return nano_accel.all_gather(os.getpid())

        pids = train()
        assert train() == pids and (epochs, made) == (2, 2)
        assert b"nano_accel" not in open("model.pt", "rb").read()
        loaded = torch.load("model.pt", weights_only=False)
        assert type(loaded) is Net and loaded.activation is squash
        print(pids)
    """)
    output, errors = script.communicate(timeout=120)
    assert (script.returncode, errors) == (0, "")
    top, pids = output.splitlines()
    assert top == "top level" and survivors(json.loads(pids)) == []


def test_killing_the_caller_ends_its_busy_workers_and_loaders_but_not_another_job(
    start_script, survivors
):
    script = start_script("""
        import ctypes, os, time, psutil, torch, nano_accel
        from every_worker import in_workers

        @in_workers
        def train(block):
            batches = iter(torch.utils.data.DataLoader(range(9), num_workers=int(block)))
            family = [os.getpid(), *(child.pid for child in psutil.Process().children())]
            print(sum(nano_accel.all_gather(family), []))
            if block:
                ctypes.PyDLL(None).sleep(120)  # holds the GIL

        train(False)
        if (child := os.fork()) == 0:  # a child of the caller must not keep the workers alive
            time.sleep(120)
            os._exit(0)
        print(child)
        train(True)
    """)
    other_job = in_workers(lambda: nano_accel.all_gather(os.getpid()))
    before = other_job()
    _, child, pids = (json.loads(script.stdout.readline()) for _ in range(3))
    try:
        time.sleep(0.3)
        script.kill()
        assert len(pids) == 4 and survivors(pids) == []
    finally:
        os.kill(child, signal.SIGKILL)
    assert other_job() == before


def test_a_forked_child_gets_its_own_workers_and_shutdown_ends_them(start_script):
    script = start_script("""
        import os, sys, psutil, nano_accel
        from every_worker import in_workers

        pids = in_workers(lambda: nano_accel.all_gather(os.getpid()))
        before = pids()
        if (child := os.fork()) == 0:
            sys.exit(0 if set(pids()).isdisjoint(before) else 1)
        assert os.waitpid(child, 0)[1] == 0 and pids() == before
        nano_accel.shutdown()
        assert psutil.Process().children() == []
    """)
    assert script.communicate(timeout=120) == ("", "") and script.returncode == 0


def test_step_hooks_run_once_whichever_process_has_made_which_optimizer(start_script):
    """AdamW inherits Adam's `step`, which PyTorch wraps when the first Adam is made."""
    script = start_script("""
        import torch, nano_accel
        from every_worker import in_workers

        def count(optimizer, scheduler):
            calls = []
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            optimizer.step()
            return len(calls)

        def counted():
            optimizer = torch.optim.AdamW([torch.ones(1, requires_grad=True)])
            return in_workers(count)(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))

        def make_adam():
            torch.optim.Adam([torch.ones(1, requires_grad=True)])

        in_workers(make_adam)()
        print(counted())
        nano_accel.shutdown()
        make_adam()
        del torch.optim.AdamW.step  # as if the Adam had come first
        print(counted())
    """)
    output, errors = script.communicate()
    assert output.split() == ["1", "1"], errors
