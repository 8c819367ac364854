"""The examples, run as a user runs them."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.timeout(300)


def run(script, *arguments, cwd, env=None):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture
def example(monkeypatch):
    """Imports one of the examples' modules."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_demo_resumes_a_killed_run_to_the_same_weights(tmp_path):
    done = run("demo.py", "--first-act", cwd=tmp_path)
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


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_demo_goes_on_with_other_ranks_to_the_same_weights(tmp_path):
    done = run("demo.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    first, *acts = re.split(r"^(?:Second act|The same on two|Going on).*$", done.stdout, flags=re.MULTILINE)
    assert "identical, bit for bit" in first
    whole, before, after = (re.findall(r"epoch (\d+) +step +(\d+) +loss (\S+)", part) for part in acts)
    assert before and after and before + after == whole
    assert before[-1][0] == after[0][0] != after[-1][0], "three ranks finish the epoch, and begin the next"
    assert float(whole[-1][2]) < 1.5, "guessing among ten digits has a loss of 2.3"
    assert float(re.search(r"differ by at most (\S+)\.", done.stdout)[1]) < 1e-12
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
    with example("local_s3").serving("my-bucket", {}):
        example("digits").write("s3://my-bucket/mine/")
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
def test_speech_learns_and_resumes_to_the_same_weights(tmp_path):
    done = run("speech.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    _, *parts = re.split(r"^(?:Training|Resuming).*$", done.stdout, flags=re.MULTILINE)
    whole, before, after = (re.findall(r"epoch (\d+) +step +(\d+) +loss (\S+)", part) for part in parts)
    assert before and after and before + after == whole
    assert before[-1][0] == after[0][0] != whole[0][0], "the break falls in the middle of a later epoch"
    assert float(whole[-1][2]) < 0.5, "guessing among five vowels has a loss of 1.6"
    assert "identical" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_every_sample_gets_its_answer_in_order_and_within_the_limit(example, tmp_path):
    done = run("rate_limited.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    before, after = (re.findall(r"^step .*", part, re.MULTILINE) for part in done.stdout.split("SIGKILL"))
    assert before[-1] == after[0], "the step after the checkpoint gets the same random rewards again"
    assert 48 <= int(re.search(r"(\d+) answered", done.stdout)[1]) <= 48 + 4

    words = [int(count) for line in before + after[1:] for count in line.partition("words")[2].split()]
    assert words == [len(text.split()) for text in example("python_texts").reference()[:48]]
    assert re.search(r"[1-9]\d* failed, [1-9]\d* ignored, 0 over the limit", done.stdout), done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_pretraining_learns(tmp_path, tmp_path_factory, hub_environment):
    """It downloads GPT-2's tokenizer."""
    env = hub_environment | {"HF_HOME": str(tmp_path_factory.mktemp("hub"))}
    done = run("pretrain.py", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr

    losses = {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", done.stdout)}
    assert list(losses) == [1, 10, 20, 30, 40]
    assert losses[40] < losses[1] - 2
    assert not list(tmp_path.iterdir())


# ddp.py, with rank 1 dying on step 60 of torchrun's first attempt.
DYING = """
import itertools, os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
import ddp

steps = itertools.count(1)
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    register_optimizer_step_post_hook(lambda *_: next(steps) == 60 and os.kill(os.getpid(), signal.SIGKILL))
ddp.main()
"""


def torchrun(script, checkpoint, restarts):
    """Two ranks. With more, the order in which gradients are summed can change at a restart."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={restarts}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--log-dir=logs"),
        *(script, "digits/", f"--checkpoint={checkpoint}"),
    ]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        # A new store for each attempt. In the old one, gloo can find the addresses of the dead ranks.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    done = subprocess.run(command, cwd=checkpoint.parent, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_reaches_the_same_weights(example, tmp_path):
    assert run("digits.py", "digits/", cwd=tmp_path).returncode == 0
    (dying := tmp_path / "dying.py").write_text(DYING)
    unbroken = torchrun(EXAMPLES / "ddp.py", tmp_path / "unbroken.pt", restarts=0)
    killed, resumed = torchrun(dying, tmp_path / "resumed.pt", restarts=1).split("resumed after step 50")

    whole, before, after = (
        re.findall(r"epoch (\d+) +step +(\d+) +loss (\S+)", part) for part in (unbroken, killed, resumed)
    )
    assert before + after == whole
    # One rank alone would take 57 steps over an epoch.
    assert [(int(epoch), int(step)) for epoch, step, _ in whole] == [(0, 25), (1, 50), (2, 75), (3, 100)]
    assert float(whole[-1][2]) < 1, "guessing among ten digits has a loss of 2.3"
    digest = example("demo").digest
    assert digest(tmp_path / "resumed.pt") == digest(tmp_path / "unbroken.pt")
