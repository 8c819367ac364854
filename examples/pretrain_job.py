"""Pre-train a tiny GPT on a mixture of prose and code. Run it again to resume from its checkpoint.

    python examples/pretrain_job.py my-texts/ --steps 1000

The folder holds reference-*.jsonl and code-*.jsonl, whose rows have a `text`. pretrain.py writes such a
folder, and runs this script. GPT-2's tokenizer is downloaded from Hugging Face on the first run.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from tokenizers import Tokenizer

import asyncdata as ad
from tiny_gpt import TinyGPT
from train import save

VOCABULARY = 50_257
END_OF_TEXT = 50_256
LENGTH = 64
WEIGHTS = {"reference": 0.7, "code": 0.3}
CHECKPOINT_EVERY = 10


def batches(folder: str) -> ad.Pipeline:
    tokenize = ad.tokenize(Tokenizer.from_pretrained("openai-community/gpt2"))
    sources = {
        name: ad.read(f"{folder}/{name}-*.jsonl", shuffle_files=True) | ad.shuffle(50) | tokenize
        for name in WEIGHTS
    }
    return (
        ad.mix(sources, WEIGHTS, until="forever", size=len)  # The weights count tokens, not documents.
        | ad.pack(LENGTH, eos=END_OF_TEXT)
        | ad.shuffle(1000)  # Parts the blocks of a long document.
        | ad.batch(4)
        | ad.collate()
    )


def train(folder: str, checkpoint: Path, steps: int, kill_at: int | None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The thread count can change how sums are rounded.
    model = TinyGPT(VOCABULARY, LENGTH)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)

    with ad.Loader(batches(folder), seed=0) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        losses = []
        if checkpoint.exists():
            saved = torch.load(checkpoint, weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            losses = saved["losses"]
            print(f"resumed after step {loader.step}", flush=True)
        if loader.step >= steps:
            return

        for batch in loader:  # The mixture has no end.
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

            if loader.step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if loader.step % CHECKPOINT_EVERY == 0 or loader.step == steps:
                save(
                    {name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, checkpoint
                )
                print(f"step {loader.step:3}  loss {loss:.6f}  saved", flush=True)
            if loader.step == steps:
                break


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="the texts: a path or URL")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die of SIGKILL at this step")
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    train(**vars(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
