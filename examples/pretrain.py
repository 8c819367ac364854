"""Pre-train a tiny GPT on a weighted mixture of prose and code, kill it, resume it, and compare the losses.

pretrain_job.py has the pipeline and the loop, and downloads GPT-2's tokenizer from Hugging Face. This exits
with an error unless every step's loss is that of an unbroken run, bit for bit.
"""

import multiprocessing
import signal
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

import torch

import pretrain_job
import python_texts

STEPS = 40
KILL_AT = 25


def train(folder: Path, checkpoint: Path, kill_at: int | None = None) -> None:
    """Run pretrain_job.py in a process of its own, and check that it ends as planned."""
    arguments = [str(folder), f"--checkpoint={checkpoint}", f"--steps={STEPS}"]
    if kill_at:
        arguments.append(f"--kill-at={kill_at}")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch._dynamo"])  # Importing it takes longer than a whole run.
    child = processes.Process(target=pretrain_job.main, args=(arguments,))
    child.start()
    child.join()
    if child.exitcode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"The training failed, with exit status {child.exitcode}.")


def compare_losses(unbroken: Path, resumed: Path) -> None:
    expected, found = (torch.load(path, weights_only=True)["losses"] for path in (unbroken, resumed))
    for step, (one, other) in enumerate(zip_longest(expected, found), 1):
        if one != other:
            sys.exit(f"\nThe losses differ at step {step}: {one} unbroken, {other} resumed.")
    print(f"\nAll {len(found)} losses are identical, from {found[0]:.2f} to {found[-1]:.2f}.", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unbroken, resumed = folder / "unbroken.pt", folder / "resumed.pt"
        python_texts.write(folder)
        print(f"Data: {python_texts.CREDIT}")

        print("\nTraining without a break", flush=True)
        train(folder, unbroken)

        print("\nTraining again, until the process is killed", flush=True)
        train(folder, resumed, KILL_AT)
        state = torch.load(resumed, weights_only=True)["loader"]["asyncdata"]
        print(f"SIGKILL at step {KILL_AT}. The loader's state in the last checkpoint is {len(state)} bytes.")

        print("\nResuming in a new process", flush=True)
        train(folder, resumed)
        compare_losses(unbroken, resumed)


if __name__ == "__main__":
    main()
