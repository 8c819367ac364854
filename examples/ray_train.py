"""The training of ddp.py on Ray Train, on a cluster that it starts on this machine. Run it again to resume.

    python examples/digits.py digits/
    python examples/ray_train.py digits/

It needs `pip install -e ".[dev-ray]"`.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import local_ray
from ddp import fit

RANKS = 2
FILE = "states.pt"


def run_rank(config: dict) -> None:
    """Ray has made the process group by now, and the loader finds its rank there."""
    import ray.train

    saved = None
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, FILE), weights_only=True)

    def keep(states: dict) -> None:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                torch.save(states, Path(folder, FILE))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"resumed": saved is not None}, checkpoint)  # Every rank must report.

    fit(config["url"], config["steps"], classes=10, saved=saved, keep=keep)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shards", type=Path, help="the folder that digits.py has written")
    parser.add_argument("--results", type=Path, default=Path("ray-results"), help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    with local_ray.cluster(cpus=RANKS):
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        result = TorchTrainer(
            run_rank,
            train_loop_config={"url": str(options.shards.resolve()), "steps": options.steps},
            scaling_config=ScalingConfig(num_workers=RANKS),
            run_config=RunConfig(
                name="digits",
                storage_path=str(options.results.resolve()),
                failure_config=FailureConfig(max_failures=1),  # Ray restarts from the last checkpoint.
            ),
        ).fit()
    print("It resumed from a checkpoint." if result.metrics["resumed"] else "It ran in one go.")
    print(f"The last checkpoint is {Path(result.checkpoint.path, FILE)}")


if __name__ == "__main__":
    main()
