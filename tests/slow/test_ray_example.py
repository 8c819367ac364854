"""The Ray Train example. `python3 run.py ray` installs Ray and runs this."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(1200)  # It starts three clusters.

# Both of Ray's ways to ask the outside are replaced, so nothing is sent even when the settings fail.
FINDING_ITSELF = """
import os
import local_ray

with local_ray.settings():
    from ray._common.usage import usage_lib
    from ray._private import services

    services.node_ip_address_from_perspective = lambda address: "asked-for-a-route"
    usage_lib.get_cloud_from_metadata_requests = lambda: "asked-the-clouds"
    config = usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    print(services.get_node_ip_address(), config.cloud_provider, usage_lib.usage_stats_enabled())
"""


@pytest.fixture(autouse=True)
def ray_keeps_to_itself():
    """No cluster starts unless this Ray heeds the example's settings."""
    done = subprocess.run(
        [sys.executable, "-c", FINDING_ITSELF], cwd=EXAMPLES, capture_output=True, text=True
    )
    assert done.stdout.split() == ["127.0.0.1", "local", "False"], done.stderr


def run(script, *arguments, cwd):
    command = [sys.executable, EXAMPLES / script, "digits/", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def weights(output):
    [path] = re.findall(r"The last checkpoint is (.*)", output)
    model = torch.load(path, weights_only=True)["model"]
    return {name: tensor.numpy().tobytes() for name, tensor in model.items()}


def test_a_run_that_ray_resumes_mid_epoch_reaches_the_same_weights(tmp_path):
    run("digits.py", cwd=tmp_path)
    unbroken = run("ray_train.py", "--results=unbroken", cwd=tmp_path)
    stopped = run("ray_train.py", "--steps=50", cwd=tmp_path)
    resumed = run("ray_train.py", cwd=tmp_path)

    assert "It ran in one go." in unbroken and "It resumed from a checkpoint." in resumed
    assert weights(resumed) == weights(unbroken) != weights(stopped)
