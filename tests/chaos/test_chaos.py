"""A short chaos run, and proof that it notices faults."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pacing import slowly

import asyncdata

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It looks for leaks in /proc.")

FAULTS = {
    "shuffle position": (
        "order/shuffle.py",
        "return [key, int(indexes[k - 1])],",
        "return [key, -1],",
    ),
    "retry offset": ("storage/storage.py", "wary = True\n", "wary, at = True, max(began, at - 1)\n"),
    "dealer": ("order/dealer.py", "return places[order] * classes", "return places[order][::-1] * classes"),
}


def chaos(*arguments, **variables):
    command = [sys.executable, Path(__file__).with_name("chaos.py"), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "count", "first"),
    [
        ("cases", 20, 3),  # Seed 2 has a Delta table, whose processes take seconds.
        pytest.param("cases", 300, 0, marks=pytest.mark.slow),
        pytest.param("rounds", 8, 0, marks=pytest.mark.slow),
        pytest.param("cases", 1, 644, marks=pytest.mark.slow),  # Ranks have read unequally far ahead.
    ],
)
def test_a_short_run(kind, count, first):
    done = chaos(kind, count, f"--first={first}")
    assert done.returncode == 0 and f"{count} {kind}, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", slowly(["cases", "rounds"]))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault, kind):
    shutil.copytree(Path(asyncdata.__file__).parent, tmp_path / "asyncdata")
    name, sound, broken = FAULTS[fault]
    text = (path := tmp_path / "asyncdata" / name).read_text()
    assert text.count(sound) == 1
    path.write_text(text.replace(sound, broken))
    done = chaos(kind, 300, "--most-failures=1", PYTHONPATH=str(tmp_path))
    print(done.stdout, done.stderr)
    assert done.returncode == 1 and "FAILED. Replay it" in done.stdout
