"""The examples' images: 1,797 handwritten digits. As a script, it writes them as WebDataset shards.

python examples/digits.py digits/
"""

import argparse
import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import asyncdata as ad

CREDIT = "Optical Recognition of Handwritten Digits, by E. Alpaydin (UCI), as shipped with scikit-learn"


def images() -> list[tuple[bytes, int]]:
    """Each digit as an 8 by 8 PNG, with its label."""
    digits = load_digits()
    pixels = (digits.images * 255 / 16).astype(np.uint8)
    return [(_png(image), int(label)) for image, label in zip(pixels, digits.target, strict=True)]


def write(folder: str) -> list[str]:
    """Write tar shards, and give their URLs. A sample is two members: `0007.png` and `0007.cls`."""
    samples = ({"__key__": f"{n:04}", "png": png, "cls": label} for n, (png, label) in enumerate(images()))
    return ad.write(samples, folder.rstrip("/") + "/train-{:02}.tar", max_count=225)


def _png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="where the shards go")
    print(f"Wrote {len(write(parser.parse_args().folder))} shards. Data: {CREDIT}")
