"""The list of patches is complete, and the docs have the same."""

import re
from pathlib import Path

import pytest
import torch

from nano_accel.hooks import patches

ROOT = Path(__file__).parents[2]


def test_the_docs_list_exactly_the_patches():
    rows = re.findall(r"^\| (`torch\..*?) \|", (ROOT / "docs/patches.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`torch\.(.*?)`", " ".join(rows))) == sorted(patches.PATCHES)


def test_no_other_file_replaces_an_attribute_of_torch():
    owner = r"(torch[\w.]*|F|nn[\w.]*|Tensor|DataLoader|Optimizer)"
    replacing = re.compile(rf"(patched|setattr)\({owner},|^\s*{owner}\.\w+ = ", re.MULTILINE)
    assert [f for f in ROOT.glob("nano_accel/**/*.py") if replacing.search(f.read_text())] == []


def test_a_patch_ends_with_its_block_and_must_be_listed():
    plain = torch.as_tensor
    with patches.wrap("as_tensor", lambda was: [was]):
        assert torch.as_tensor == [plain]
    assert torch.as_tensor is plain
    with pytest.raises(AssertionError, match="torch.add is not in the list"):
        patches.keep("add")
