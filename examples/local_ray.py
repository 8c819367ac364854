"""A Ray cluster on this machine alone, which contacts no other host. A real cluster needs none of this."""

import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def settings() -> Iterator[None]:
    """The environment for Ray. Enter it before Ray is first imported."""
    with tempfile.TemporaryDirectory() as home:
        # Even without usage statistics and dashboard, Ray asks the clouds' metadata addresses where it
        # runs, unless the home folder has this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        changes = {
            # This keeps torch's traffic on this machine. Its store still listens on every interface.
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RES_OPTIONS": "attempts:0",  # torch would ask a name server what 127.0.0.1 is called,
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # and warns when it gets no answer.
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # Packages in the real home folder are still found.
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this makes Ray's address 127.0.0.1. Otherwise it looks for a route to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with patch.dict(os.environ, changes):
            yield


@contextmanager
def cluster(cpus: int) -> Iterator[None]:
    with settings():
        import ray

        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # Ray asks a metadata address about any TPU that it finds.
            object_store_memory=100 << 20,
            include_dashboard=False,
        )
        try:
            yield
        finally:
            ray.shutdown()
