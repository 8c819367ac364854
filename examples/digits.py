"""The examples' data: 1,797 handwritten digits, as PNG files or WebDataset shards."""

import io
import tarfile

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CREDIT = "Optical Recognition of Handwritten Digits, by E. Alpaydin (UCI), as shipped with scikit-learn"


def images() -> list[tuple[bytes, int]]:
    """Each digit as an 8 by 8 PNG, with its label."""
    digits = load_digits()
    pixels = (digits.images * 255 / 16).astype(np.uint8)
    return [(_png(image), int(label)) for image, label in zip(pixels, digits.target, strict=True)]


def shards(per_shard: int = 225) -> dict[str, bytes]:
    """Tar files by name. A sample is two members with one key: `0007.png` and `0007.cls`."""
    members = []
    for number, (png, label) in enumerate(images()):
        members += [(f"{number:04}.png", png), (f"{number:04}.cls", b"%d" % label)]
    size = 2 * per_shard
    return {
        f"train-{at // size:02}.tar": _tar(members[at : at + size]) for at in range(0, len(members), size)
    }


def _png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def _tar(members: list[tuple[str, bytes]]) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()
