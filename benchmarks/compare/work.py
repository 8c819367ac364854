"""The settings and functions that all contestants share, so that they do the same work."""

import io
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from benchmarks.compare.corpus import BUCKET, Corpus

BATCH = 256
SHUFFLE = 1000
BLOCK = 1024
END_OF_TEXT = 50256
INTEGERS = 1_000_000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def decode(sample: dict[str, Any]) -> tuple[Any, int]:
    import numpy as np
    from PIL import Image

    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    return np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR)), int(sample["cls"])


def stack(pairs: list[tuple[Any, int]]) -> Any:
    import numpy as np
    import torch

    return torch.from_numpy(np.stack([pixels for pixels, _ in pairs]))


def increment(number: int) -> int:
    return number + 1


def tokenizer(corpus: Corpus) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(corpus.tokenizer)).compile()


def store() -> Any:
    from obstore.store import S3Store

    return S3Store(BUCKET, client_options={"allow_http": True})


def in_lists(items: Iterable[Any], size: int = BATCH) -> Iterator[list[Any]]:
    rest = iter(items)
    while taken := list(islice(rest, size)):
        yield taken
