"""The code in the README and the docs runs, and their links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nano_accel
from nano_accel.config.flags import Flags
from nano_accel.passes.built_in import BUILT_IN

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def what_the_docs_take_for_granted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    data = TensorDataset(torch.randn(64, 8), torch.randint(3, (64,)))
    names = {"torch": torch, "nn": nn, "F": nn.functional, "nano_accel": nano_accel}
    return names | {
        "accelerate": nano_accel.accelerate,
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "loader": DataLoader(data, 16, shuffle=True),
        "test_loader": DataLoader(data, 16),
    }


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:This CPU has no native")
def test_the_code_runs_as_a_script_would(page, tmp_path, monkeypatch):
    script = types.ModuleType("__main__")
    if page.name != "README.md":  # that one must run as it stands
        vars(script).update(what_the_docs_take_for_granted())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", script)
    for number, code in enumerate(blocks(page), 1):
        assert "ray" not in re.findall(r"\w+", code), (
            "Ray may only run in the cluster tests' namespaces"
        )
        exec(compile(code, f"{page.name}, block {number}", "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_flag_and_pass_is_documented():
    text = (ROOT / "docs/flags.md").read_text()
    names = [*Flags.__annotations__, *(each.name for each in BUILT_IN)]
    assert [name for name in names if f"`{name}`" not in text] == []
