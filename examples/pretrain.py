"""Pre-train a tiny GPT on a weighted mixture of Python's documentation and source.

GPT-2's tokenizer is downloaded from Hugging Face on the first run. train.py shows how to add checkpoints.
"""

import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer

import asyncdata as ad
import python_texts
from tiny_gpt import TinyGPT

VOCABULARY = 50_257
END_OF_TEXT = 50_256
LENGTH = 64
WEIGHTS = {"reference": 0.7, "code": 0.3}
STEPS = 40


def batches(folder: str) -> ad.Pipeline:
    """`folder` is a path or URL with reference-*.jsonl and code-*.jsonl, whose rows have a `text`."""
    tokenize = ad.tokenize(Tokenizer.from_pretrained("openai-community/gpt2"))
    sources = {
        name: ad.read(f"{folder}/{name}-*.jsonl", shuffle=True) | ad.shuffle(50) | tokenize
        for name in WEIGHTS
    }
    return (
        ad.mix(sources, WEIGHTS, until="forever", size=len)  # The weights count tokens, not documents.
        | ad.pack(LENGTH, eos=END_OF_TEXT)
        | ad.shuffle(1000)  # Parts the blocks of a long document.
        | ad.batch(4)
        | ad.collate()
    )


def train(folder: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    model = TinyGPT(VOCABULARY, LENGTH)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)

    with ad.Loader(batches(folder), seed=0, steps_per_epoch=STEPS) as loader:
        for batch in loader:
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step == 1 or loader.step % 10 == 0:
                print(f"step {loader.step:3}  loss {loss:.6f}", flush=True)


if __name__ == "__main__":
    print(f"Data: {python_texts.CREDIT}")
    with tempfile.TemporaryDirectory() as folder:
        python_texts.write(Path(folder))
        train(folder)
