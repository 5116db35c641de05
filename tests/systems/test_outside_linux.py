"""On Windows, and as on macOS: here that is a process in which Linux's own names are hidden."""

import mmap
import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from nano_accel.csrc import build
from nano_accel.system import native_library, operating_system

ROOT = Path(__file__).parents[2]
SYSTEM = "macOS" if operating_system.IS_LINUX else operating_system.NAME
HIDING = """
import fcntl, mmap, os, select, signal, socket, sys, tempfile
tempfile._O_TMPFILE_WORKS = False
for owner, names in {
    os: "sched_getaffinity sched_setaffinity memfd_create posix_fallocate pidfd_open pipe2 "
    "fdatasync eventfd O_TMPFILE O_PATH",
    fcntl: "F_SETSIG F_ADD_SEALS",
    mmap: "MADV_HUGEPAGE MADV_REMOVE MAP_POPULATE",
    select: "epoll",
    signal: "SIGRTMIN SIGPWR sigtimedwait",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT SO_PEERCRED",
}.items():
    for name in names.split():
        vars(owner).pop(name, None)
"""
AS_ON_MACOS = f"""
import psutil, torch, torch._dynamo  # as they are built for this system
{HIDING}
sys.platform = "darwin"
from nano_accel.system import operating_system
sys.platform, operating_system.PYTORCHS_LIBRARY = "linux", "libtorch_cpu.so"
from nano_accel.system import cpus
cpus.ROOT = cpus.Path("/no such folder")
"""
TRAINING = """
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import nano_accel
from nano_accel import ConfigError, accelerate

def train(model, loader):
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

def made(**options):
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 32, 3), nn.GELU()
    data = TensorDataset(torch.randn(96, 3, 20, 20), torch.randint(10, (96,)))
    model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(), nn.Linear(32 * 256, 10))
    return model, DataLoader(data, 32, shuffle=True, **options)

def refusal(function, *arguments):
    try:
        function(*arguments)
    except ConfigError as error:
        return str(error)
"""


@pytest.fixture
def run(tmp_path):
    def run(body, *command, as_elsewhere=True, **variables):
        start = AS_ON_MACOS * (as_elsewhere and operating_system.IS_LINUX) + TRAINING
        main = textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "train.py").write_text(f"{start}\nif __name__ == '__main__':\n{main}")
        done = subprocess.run(
            [sys.executable, *command, "train.py"],
            cwd=tmp_path,
            env=os.environ | variables,
            input="",
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def test_split_mode_gives_its_result_from_one_process_and_says_so(run):
    printed = run("""
        for name in nano_accel.__all__:
            getattr(nano_accel, name)
        for count in (4, "auto"):
            fast = accelerate(train, num_processes=count)
            torch.testing.assert_close(fast(*made()), train(*made()), atol=1e-4, rtol=0)
            assert fast.report.num_processes == 1 and not fast.report.failed
            assert fast.report.threads == torch.get_num_threads()
            assert {"batch_norm", "pointwise"} <= {*fast.report.operators}
            print(fast.report)
    """)
    assert printed.count(f"need Linux, and this is {SYSTEM}") == 2


def test_whole_batches_and_launchers_are_refused_by_the_systems_name(run):
    printed = run("""
        import os
        for flags in ({"auto_lr": True}, {"split_batches": False}, {"distributed_backend": "ray"}):
            print(refusal(accelerate(train, num_processes=2, **flags), *made()))
        model, loader = made()
        loader = DataLoader(loader.dataset, sampler=DistributedSampler(loader.dataset, 2, 0))
        print(refusal(accelerate(train, num_processes=2), model, loader))
        os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        print(refusal(accelerate(train), *made()))
    """)
    assert printed.count(f"this is {SYSTEM}") == 5


def test_the_runner_trains_and_resumes_with_processes_asked_for(run):
    run("""
        from nano_accel import Runner

        settings = {"model_dir": "run", "max_steps": 3, "num_processes": 2}

        def runner():
            model, loader = made()
            step = lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            return Runner(model, optimizer, step, **settings), model, loader

        (first, trained, loader), (second, resumed, _) = runner(), runner()
        first.train(loader)
        second.train(loader)
        torch.testing.assert_close(resumed.state_dict(), trained.state_dict())
    """)


@pytest.mark.parametrize("form", ["decorator", pytest.param("command", marks=pytest.mark.slow)])
def test_a_loaders_workers_that_are_spawned_give_plains_batches(run, form):
    body = """
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        print(f"{(FUNCTION)(*made(**options)).norm():.2f}")
    """
    plain = run(body.replace("FUNCTION", "train"), as_elsewhere=False).split()[0]
    if form == "decorator":
        assert run(body.replace("FUNCTION", "accelerate(train)")).split()[0] == plain
    else:
        printed = run(
            body.replace("FUNCTION", "train"), "-m", "nano_accel", "run", as_elsewhere=False
        )
        assert printed.split()[0] == plain and "batch_norm" in printed


def test_the_cache_is_in_the_systems_usual_place(run, tmp_path):
    body = "from nano_accel.autotune import cache; print(cache.folder())"
    printed = run(body, as_elsewhere=False, XDG_CACHE_HOME="", HOME=str(tmp_path))
    usual = {"Linux": ".cache", "macOS": "Library/Caches", "Windows": "AppData/Local"}
    assert Path(printed.strip()).match(f"{usual[operating_system.NAME]}/nano_accel/*")


def test_a_failed_import_shows_its_cause():
    script = "import torch; del torch.channels_last; from nano_accel import accelerate"
    done = subprocess.run([sys.executable, "-c", script], input="", capture_output=True, text=True)
    assert done.returncode and "channels_last" in done.stderr.splitlines()[-1]


def test_weights_from_a_mapped_file_are_known_as_such(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(4096))
    with (tmp_path / "weights").open("rb") as file:
        mapped = torch.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8
        )
    found = [operating_system.is_in_a_mapped_file(x.data_ptr()) for x in (mapped, mapped.clone())]
    assert found == [operating_system.NAME != "macOS", False]


@pytest.mark.linux
def test_building_from_source_needs_no_name_of_linuxs():
    script = f"{HIDING}\nimport runpy; runpy.run_path({build.__file__!r}, run_name='__main__')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("cpu", "number"), [("aarch64", 0x0100000C), ("x86_64", 0x01000007)])
def test_the_library_compiles_for_apples_cpus(cpu, number, tmp_path):
    if not (python := ROOT / ".venv-wheels/bin/python").exists():
        pytest.skip("needs the tools of `make wheel-windows`")
    compiler = [str(python), "-m", "ziglang", "cc", "-target", f"{cpu}-macos"]
    build.build(compiler, library := tmp_path / "libnano_accel.so")
    contents = library.read_bytes()
    assert struct.unpack_from("<II", contents) == (0xFEEDFACF, number)
    assert b"_nano_tensor_extension" in contents and b"_nano_gemm_" in contents


@pytest.mark.skipif(not operating_system.IS_WINDOWS, reason="it is of the wheel for Windows")
def test_the_wheel_has_every_variant():
    assert [*native_library.loaded().manifest["variants"]] == [
        each.name for each in build._VARIANTS["x86_64"]
    ]
