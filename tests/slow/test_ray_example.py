"""The Ray Train example. `python3 run.py ray` installs Ray and runs this."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(600)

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


def test_ray_restarts_a_killed_rank_and_reaches_the_same_weights(tmp_path):
    command = [sys.executable, EXAMPLES / "ray_train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    assert re.findall(r"It (ran in one go|resumed)", done.stdout) == ["ran in one go", "resumed"]
    first, second = re.findall(r"sha256 (\w{64})", done.stdout)
    assert first == second
    assert not list(tmp_path.iterdir())
