import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[4] / "examples" / "recommender.py"


@pytest.mark.slow
def test_the_recommender_learns_the_same_with_split_tables():
    command = [sys.executable, EXAMPLE, "--users=501", "--items=80", "--steps=40"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, split = map(float, re.findall(r"test accuracy ([\d.]+)%", done.stdout))
    assert plain > 90 and abs(split - plain) < 0.5
    assert "users is split, at most 251 of 501 rows" in done.stdout
    assert done.stdout.count(" is split") == 3 and "Warning" not in done.stderr
