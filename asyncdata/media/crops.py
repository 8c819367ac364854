"""Which part of a picture to take, and where it lies in a file that is stored turned. Pure arithmetic."""

import math
from collections.abc import Callable

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as edges between pixels."""

Orientation = tuple[bool, bool, bool]
"""How stored pixels become upright: whether to transpose, then to mirror, then to reverse the rows."""

UPRIGHT: Orientation = (False, False, False)
ORIENTATIONS: dict[int, Orientation] = {
    1: UPRIGHT,
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
"""By EXIF orientation."""

_ATTEMPTS = 10
_CENTER_SHARE = 0.875


def random_box(
    width: int, height: int, scale: tuple[float, float], ratio: tuple[float, float], draw: Callable[[], float]
) -> Box:
    """A crop with the distribution of torchvision's `RandomResizedCrop`."""
    least, most = scale
    narrowest, widest = ratio
    for _ in range(_ATTEMPTS):
        area = width * height * (least + (most - least) * draw())
        aspect = narrowest * (widest / narrowest) ** draw()
        crop_width = round(math.sqrt(area * aspect))
        crop_height = round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            top = int(draw() * (height - crop_height + 1))
            left = int(draw() * (width - crop_width + 1))
            return left, top, left + crop_width, top + crop_height

    crop_width, crop_height = width, height
    if width / height < narrowest:
        crop_height = max(1, round(width / narrowest))
    elif width / height > widest:
        crop_width = max(1, round(height * widest))
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height


def center_box(width: int, height: int, target_width: int, target_height: int) -> Box:
    """What is left by torchvision's `Resize(256)` and `CenterCrop(224)`, in proportion for other targets."""
    resized_width = round(target_width / _CENTER_SHARE)
    resized_height = round(target_height / _CENTER_SHARE)
    if width * resized_height <= height * resized_width:
        resized_height = resized_width * height // width
    else:
        resized_width = resized_height * width // height
    left = round((resized_width - target_width) / 2)
    top = round((resized_height - target_height) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + target_width) * width / resized_width,
        (top + target_height) * height / resized_height,
    )


def stored_box(box: Box, width: int, height: int, turn: Orientation) -> Box:
    """Where a box in the upright picture, of this width and height, lies among the stored pixels."""
    left, top, right, bottom = box
    transpose, mirror, reverse_rows = turn
    if mirror:
        left, right = width - right, width - left
    if reverse_rows:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if transpose else (left, top, right, bottom)


def reduction(box: Box, target_width: int, target_height: int) -> int:
    """The largest of JPEG's divisors 1, 2, 4 and 8 that leaves the box at least the target's size."""
    left, top, right, bottom = box
    divisor = 1
    while divisor < 8 and right - left >= 2 * divisor * target_width:
        if bottom - top < 2 * divisor * target_height:
            break
        divisor *= 2
    return divisor
