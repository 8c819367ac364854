"""How fast `pack(split=False)` is, and how full its blocks are."""

import time
from collections.abc import Iterator

import numpy as np

import asyncdata as ad

_LENGTH = 2048


def whole(scale: float) -> Iterator[str]:
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(5.8, 0.8, max(20, round(40_000 * scale))).clip(8, _LENGTH).astype(int)
    ids = [rng.integers(1, 50_000, size) for size in sizes]
    masks = [(np.arange(size) > size // 3).astype(np.int64) for size in sizes]
    rows = [{"input_ids": each, "assistant_masks": mask} for each, mask in zip(ids, masks, strict=True)]
    list(ad.items(ids[:1]) | ad.pack(_LENGTH, split=False))  # It imports torch.
    for title, documents in {"ids": ids, "rows with a mask": rows}.items():
        start, cpu = time.perf_counter(), time.process_time()
        blocks = sum(1 for _ in ad.items(documents) | ad.pack(_LENGTH, split=False))
        millions = sizes.sum() / 1e6
        yield (
            f"{title}: {millions / (time.perf_counter() - start):.1f} million tokens a second, "
            f"{millions / (time.process_time() - cpu):.1f} by CPU time, "
            f"in blocks that are {sizes.sum() / blocks / _LENGTH:.2%} full"
        )
