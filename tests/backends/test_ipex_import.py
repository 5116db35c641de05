import sys

import oracle
import pytest
import torch
from torch import nn

from nano_accel import NanoAccelWarning
from nano_accel.backends.ipex import ipex_import
from nano_accel.system import cpus

MATCHING = ".".join(torch.__version__.split(".")[:2]) + ".0"


def make():
    def train(model, optimizer, x):
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()

    model = nn.Linear(3, 2)
    return train, model, torch.optim.SGD(model.parameters(), 0.1), torch.randn(6, 3)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package where IPEX is looked for. Gives the file that importing it makes."""
    monkeypatch.setattr(ipex_import, "NAME", "stand_in_for_ipex")
    monkeypatch.setattr(cpus, "has", lambda *features: "avx2" in features)
    ipex_import._failed_import.cache_clear()

    def install(version):
        folder = tmp_path / f"stand_in_for_ipex-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: stand_in_for_ipex\nVersion: {version}\n")
        code = f"open({str(tmp_path / 'imported')!r}, 'a').write('x'); raise SystemExit('no')"
        (tmp_path / "stand_in_for_ipex.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path / "imported"

    yield install
    ipex_import._failed_import.cache_clear()


def falls_back(reason, workers=1, **flags):
    with pytest.warns(NanoAccelWarning) as caught:
        report = oracle.check(make, workers, shared=False, use_ipex=True, **flags)
    (message,) = (str(w.message) for w in caught if "no native" not in str(w.message))
    assert reason in message
    assert "IPEX 2.8, which needs torch 2.8" in message
    assert reason in report.skipped["use_ipex"]
    assert "conflicts" not in str(report)


def test_missing(install):
    falls_back("not installed")


def test_another_version_is_never_imported(install):
    imported = install("1.13.0")
    falls_back(f"IPEX 1.13.0 does not match torch {torch.__version__}")
    assert not imported.exists()


def test_without_avx2_it_is_never_imported(install, monkeypatch):
    imported = install(MATCHING)
    monkeypatch.setattr(cpus, "has", lambda *features: False)
    falls_back("AVX2")
    assert not imported.exists()


def test_bf16_needs_more_of_the_cpu(install):
    imported = install(MATCHING)
    falls_back("AVX-512", precision="bf16", tolerance=0.05)
    assert not imported.exists()


def test_an_import_that_exits_is_survived_and_not_repeated(install):
    imported = install(MATCHING)
    falls_back("raised SystemExit")
    falls_back("raised SystemExit")
    assert imported.read_text() == "x"
    assert ipex_import.NAME not in sys.modules


def test_several_processes_give_one_warning():
    falls_back("not in float64", workers=2, precision=64)
