"""An array that travels with a batch. Workers import this module, so it needs no torch."""

import numpy as np
from model import number


def add_payload(batch):
    return batch, np.full(1 << 20, number(batch) % 251, np.uint8)


def strip_payload(pair):
    batch, array = pair
    assert (array == number(batch) % 251).all(), "The array is another batch's."
    return batch
