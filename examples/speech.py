"""A tiny speech job: tell vowels apart, in batches of a few seconds of sound, stopped and resumed.

The recordings are generated, as FLAC at several rates, and come from an S3 server that the example starts.
It needs the `audio` extra.
"""

import io
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

import asyncdata as ad
import local_s3

RATE, WINDOW, HOP, EPOCHS = 16_000, 256, 128, 3
FORMANTS = [(800, 1200), (450, 2000), (280, 2400), (450, 850), (300, 700)]
"""The two resonances, in Hz, of a, e, i, o and u."""


def recordings(count: int) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for number in range(count):
        vowel, rate = number % len(FORMANTS), int(rng.choice([16_000, 22_050, 44_100]))
        time = np.arange(int(rate * rng.uniform(0.2, 1.5))) / rate
        harmonics = rng.uniform(90, 140) * np.arange(1, 30)
        levels = sum(1 / (1 + ((harmonics - formant) / 80) ** 2) for formant in FORMANTS[vowel])
        voice = levels @ np.sin(2 * np.pi * np.outer(harmonics, time))
        samples = 0.1 * voice + rng.normal(0, 0.003, len(time))
        soundfile.write(file := io.BytesIO(), samples, rate, format="FLAC")
        yield {"__key__": f"{number:04}", "flac": file.getvalue(), "cls": vowel}


def seconds(sample: dict) -> float:
    return len(sample["flac"]) / RATE


def spectra(waves: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each sound's mean log spectrum, over the windows that hold no padding."""
    windows = waves.unfold(1, WINDOW, HOP) * torch.hann_window(WINDOW)
    is_sound = torch.arange(windows.shape[1]) * HOP + WINDOW <= lengths[:, None]
    levels = torch.fft.rfft(windows).abs().log1p() * is_sound[..., None]
    return levels.sum(1) / is_sound.sum(1, keepdim=True)


def train(url: str, checkpoint: Path, stop_at: int | None = None) -> torch.Tensor:
    """Go on from `checkpoint` if it exists, and give the weights."""
    pipeline = (
        ad.read(url, shuffle_files=True)
        | ad.shuffle(100)
        | ad.decode(audio=ad.Audio(RATE))
        | ad.bucket(8.0, length=seconds, buffer=50)  # At most 8 s in a batch, padding included.
        | ad.shuffle(8)
        | ad.collate(partial(ad.pad_collate, lengths=True))
    )
    torch.manual_seed(0)
    model = nn.Linear(WINDOW // 2 + 1, len(FORMANTS))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    with ad.Loader(pipeline, seed=0) as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                logits = model(spectra(batch["flac"], batch["flac_lengths"]))
                loss = nn.functional.cross_entropy(logits, batch["cls"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if loader.step % 5 == 0:
                    print(f"epoch {epoch}  step {loader.step:3}  loss {loss:.4f}  {len(logits)} sounds")
                if loader.step == stop_at:
                    torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
                    return model.weight
    return model.weight


def main() -> None:
    with local_s3.serving("speech", {}), tempfile.TemporaryDirectory() as folder:
        ad.write(recordings(150), "s3://speech/train-{:02}.tar", max_count=50)
        job = partial(train, "s3://speech/train-*.tar", Path(folder, "checkpoint.pt"))
        print("Training without a break")
        unbroken = job()
        print("Training until step 27")
        job(stop_at=27)
        print("Resuming")
        if not torch.equal(job(), unbroken):
            raise SystemExit("The weights differ.")
        print("The weights are identical.")


if __name__ == "__main__":
    main()
