"""The examples that read text, run as a user runs them. One downloads GPT-2's tokenizer."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.timeout(300)


def run(script, cwd, env=None):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not list(cwd.iterdir())
    return done.stdout


@pytest.fixture
def example(monkeypatch):
    """Imports one of the examples' modules."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.slow
def test_pretraining_resumes_a_killed_run_to_the_same_losses(tmp_path, tmp_path_factory, hub_environment):
    output = run("pretrain.py", tmp_path, {**hub_environment, "HF_HOME": str(tmp_path_factory.mktemp("hub"))})

    _, unbroken, killed, resumed = re.split(r"^(?:Training|Resuming).*$", output, flags=re.MULTILINE)
    whole, before, after = (
        re.findall(r"step +(\d+) +loss (\S+)", part) for part in (unbroken, killed, resumed)
    )
    assert before and after, "a run that starts again from nothing would end with the same losses too"
    assert before + after == whole
    first, last = re.search(r"All 40 losses are identical, from (\S+) to (\S+)\.", output).groups()
    assert float(last) < float(first) - 2


@pytest.mark.parametrize("losses", [[3.0, 2.0000001, 1.0], [3.0]])
def test_pretraining_fails_at_the_first_loss_that_differs(example, tmp_path, losses):
    import torch

    torch.save({"losses": [3.0, 2.0, 1.0]}, tmp_path / "unbroken.pt")
    torch.save({"losses": losses}, tmp_path / "resumed.pt")
    with pytest.raises(SystemExit, match="The losses differ at step 2"):
        example("pretrain").compare_losses(tmp_path / "unbroken.pt", tmp_path / "resumed.pt")


def test_every_sample_gets_its_answer_in_order_and_within_the_limit(example, tmp_path):
    output = run("rate_limited.py", tmp_path)

    words = [int(count) for line in re.findall(r"words (.*)", output) for count in line.split()]
    assert words == [len(text.split()) for text in example("python_texts").reference()[:48]]
    assert re.search(r"[1-9]\d* failed, [1-9]\d* ignored, 0 over the limit", output), output


@pytest.mark.anyio
async def test_the_service_refuses_requests_beyond_its_limit(example):
    times = [0, 0.5, 0.9, 1, 1.4, 1.5]
    service = example("rate_limited_service").Service(2, clock=iter(times).__next__)
    statuses = []
    async with service.serving() as url, aiohttp.ClientSession() as session:
        for _ in times:
            async with session.post(url, data="two words") as response:
                statuses.append(response.status)
    assert statuses == [200, 200, 429, 200, 429, 200]
    assert service.outcomes == {"answered": 4, "over the limit": 2}
