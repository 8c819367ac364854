"""The examples, run as a user runs them."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.timeout(300)


def run(script, *arguments, cwd):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def example(monkeypatch):
    """Imports one of the examples' modules."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_demo_resumes_a_killed_run_to_the_same_weights(tmp_path):
    done = run("demo.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    _, unbroken, killed, resumed = re.split(r"^(?:Training|Resuming).*$", done.stdout, flags=re.MULTILINE)
    whole, before, after = (
        re.findall(r"epoch (\d+) +step +(\d+) +loss (\S+)", part) for part in (unbroken, killed, resumed)
    )
    assert before and after, "a run that starts again from nothing would end with the same weights too"
    assert before + after == whole
    assert before[-1][0] == after[0][0] != whole[0][0], "the break falls in the middle of a later epoch"
    assert float(whole[-1][2]) < 0.5, "guessing among ten digits has a loss of 2.3"
    first, second = re.findall(r"sha256 (\w{64})", done.stdout)
    assert first == second
    assert not list(tmp_path.iterdir())


def test_demo_fails_if_one_bit_of_the_weights_differs(example, monkeypatch, tmp_path):
    import torch

    def train(url, checkpoint, classes, kill_at=None):
        weight = torch.tensor([1.0, -0.0 if checkpoint.stem == "resumed" else 0.0])  # Equal, as numbers.
        torch.save({"model": {"weight": weight}, "loader": {"asyncdata": ""}}, checkpoint)

    demo = example("demo")
    monkeypatch.setattr(demo, "train", train)
    with pytest.raises(SystemExit, match="The weights differ"):
        demo.demonstrate("unused", 10, tmp_path)


@pytest.mark.slow
def test_demo_reads_the_url_it_is_given(example, tmp_path):
    tar = example("digits").shards()["train-00.tar"]
    with example("local_s3").serving("my-bucket", {"mine/a.tar": tar}):
        done = run("demo.py", "s3://my-bucket/mine/", "--classes=5", cwd=tmp_path)
    assert done.returncode == 1
    assert "Give the number of classes with --classes" in done.stderr
    assert "identical" not in done.stdout


@pytest.mark.slow
def test_async_loop_learns_from_every_image_in_every_epoch(tmp_path):
    done = run("async_loop.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    epochs = re.findall(r"epoch \d+: (\d+) images, (\d+)% right", done.stdout)
    assert [seen for seen, _ in epochs] == ["240"] * 3
    assert int(epochs[-1][1]) > 80


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_reaches_the_same_weights(tmp_path):
    done = run("ddp.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    _, unbroken, killed, resumed = re.split(r"^Training.*|resumed after step 50", done.stdout, flags=re.M)
    whole, before, after = (
        re.findall(r"epoch (\d+) +step +(\d+) +loss (\S+)", part) for part in (unbroken, killed, resumed)
    )
    assert before + after == whole
    # One rank alone would take 57 steps over an epoch.
    assert [(int(epoch), int(step)) for epoch, step, _ in whole] == [(0, 25), (1, 50), (2, 75), (3, 100)]
    assert float(whole[-1][2]) < 1, "guessing among ten digits has a loss of 2.3"
    first, second = re.findall(r"sha256 (\w{64})", done.stdout)
    assert first == second
    assert not list(tmp_path.iterdir())
