"""Train from a bucket, kill the training mid-epoch, resume it, and compare with an unbroken run.

Without a URL it serves handwritten digits from an S3 server of its own. With one, it reads your shards:
train.py says what they must hold. It exits with an error unless the weights are the same, bit for bit.

On the digits there is a second act. global_batch.py trains under torchrun, is killed on two ranks and goes on
with three. Its weights must be those of one unbroken process, to float64 rounding.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

import digits
import local_s3

STEPS = 200
KILL_AT = 90
JOB_KILL_AT = 10
ROUNDING = 1e-12


@contextmanager
def digits_bucket() -> Iterator[str]:
    heading("Packing handwritten digits into an S3 bucket")
    with local_s3.serving("digits", {}) as endpoint:
        shards = digits.write("s3://digits")
        url = "s3://digits/train-*.tar"
        say(f"{url}: {len(shards)} WebDataset shards, served at {endpoint}")
        say(f"Data: {digits.CREDIT}")
        yield url


def train(url: str, checkpoint: Path, classes: int, kill_at: int | None = None) -> None:
    """Run train.py in a process of its own, and check that it ends as planned."""
    script = Path(__file__).with_name("train.py")
    options = [f"--checkpoint={checkpoint}", f"--steps={STEPS}", f"--classes={classes}"]
    if kill_at:
        options.append(f"--kill-at={kill_at}")
    with subprocess.Popen(
        [sys.executable, script, url, *options], stdout=subprocess.PIPE, text=True
    ) as child:
        for line in child.stdout:
            say(line.rstrip())
    if child.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"The training failed, with exit status {child.returncode}.")


def digest(checkpoint: Path) -> str:
    """A hash of every bit of the model's weights."""
    weights = torch.load(checkpoint, weights_only=True)["model"]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values())).hexdigest()


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def say(text: str) -> None:
    print(f"  {text}", flush=True)


def demonstrate(url: str, classes: int, folder: Path) -> None:
    unbroken, resumed = folder / "unbroken.pt", folder / "resumed.pt"

    heading("Training without a break")
    train(url, unbroken, classes)

    heading("Training again, until the process is killed")
    train(url, resumed, classes, KILL_AT)
    state = torch.load(resumed, weights_only=True)["loader"]["asyncdata"]
    say(f"SIGKILL at step {KILL_AT}. The loader's state in the last checkpoint is {len(state)} bytes.")

    heading("Resuming in a new process")
    train(url, resumed, classes)
    compare(unbroken, resumed)


def compare(unbroken: Path, resumed: Path) -> None:
    heading("Comparing the weights")
    expected, found = digest(unbroken), digest(resumed)
    say(f"unbroken  sha256 {expected}")
    say(f"resumed   sha256 {found}")
    if found != expected:
        sys.exit("\nThe weights differ.")
    heading("The weights are identical, bit for bit.")


def torchrun(ranks: int, url: str, checkpoint: Path, kill_at: int | None = None) -> None:
    """Run global_batch.py on this machine alone, and check that it ends as planned."""
    folder = checkpoint.parent
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--log-dir={folder}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(Path(__file__).with_name("global_batch.py"), url),
        *(f"--checkpoint={checkpoint}", f"--index={folder / 'indexes'}"),
        *([f"--kill-at={kill_at}"] if kill_at else []),
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    log = folder / "torchrun.log"  # It reports a killed rank at length.
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env) as child,
    ):
        for line in child.stdout:
            say(line.rstrip())
    as_planned = "SIGKILL" in log.read_text() if kill_at else child.returncode == 0
    if not as_planned:
        sys.exit(f"{log.read_text()}\nThe training failed, with exit status {child.returncode}.")


def demonstrate_resize(url: str, folder: Path) -> None:
    unbroken, resized = folder / "one-rank.pt", folder / "resized.pt"

    heading("Second act: a full shuffle and a global batch, on one rank without a break")
    torchrun(1, url, unbroken)

    heading("The same on two ranks, until one is killed")
    torchrun(2, url, resized, JOB_KILL_AT)
    say(f"SIGKILL at step {JOB_KILL_AT}.")

    heading("Going on with three ranks, which divide neither the shards nor the global batch")
    torchrun(3, url, resized)

    expected, found = (torch.load(path, weights_only=True)["model"] for path in (unbroken, resized))
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in expected]).abs().max()
    if not difference < ROUNDING:
        sys.exit(f"\nThe weights differ, by up to {difference:.1e}.")
    heading(f"The weights are the same to float64 rounding: they differ by at most {difference:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", help="your own shards: a path, URL, folder, glob or brace range")
    parser.add_argument("--classes", type=int, default=10, help="how many classes they have")
    parser.add_argument("--first-act", action="store_true", help="leave out the second act")
    options = parser.parse_args()
    data = nullcontext(options.url) if options.url else digits_bucket()
    with data as url, tempfile.TemporaryDirectory() as folder:
        demonstrate(url, options.classes, Path(folder))
        if not (options.url or options.first_act):  # It would read all of your shards, to index them.
            demonstrate_resize(url, Path(folder))


if __name__ == "__main__":
    main()
