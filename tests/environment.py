"""An environment in which no client looks for a real cloud."""

import atexit
import os
import shutil
import tempfile

import servers

_KEPT = ("HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


def isolate():
    for variable in [
        name
        for name in os.environ
        if name.startswith(("AWS_", "GOOGLE_", "FSSPEC_", "AZURE_", "HF_", "HUGGING", "REQUESTS_CA_"))
    ]:
        if variable not in _KEPT:
            del os.environ[variable]
    caches = tempfile.mkdtemp(prefix="asyncdata-tests-")
    atexit.register(shutil.rmtree, caches, ignore_errors=True)
    os.environ.update(
        XDG_CACHE_HOME=caches,
        AWS_ACCESS_KEY_ID=servers.KEY,
        AWS_SECRET_ACCESS_KEY=servers.SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        FSSPEC_CONFIG_DIR=os.devnull,
        HF_HOME=os.path.join(os.path.dirname(__file__), "absent"),
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_GCE_CHECK="true",
        RES_OPTIONS="attempts:0",  # torch's store would ask a name server what 127.0.0.1 is called.
        NO_PROXY="127.0.0.1,localhost",
        no_proxy="127.0.0.1,localhost",
    )
