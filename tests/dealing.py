"""A plain model of which rank gets which batch: it plays the turns one by one."""

import itertools
import math


def hands(lengths, size, done=None, starts=None):
    """Each rank's `(lane, number)` in order, without those `done`. Cycles begin at each lane's start."""
    classes = math.gcd(len(lengths), size)
    dealt = [[] for _ in range(size)]
    for first in range(classes):
        lanes, ranks = range(first, len(lengths), classes), range(first, size, classes)
        table = [
            [lanes[(j * len(lanes) + t) // len(ranks)] for t in range(len(lanes))] for j in range(len(ranks))
        ]
        for row in table:
            alone = sorted({lane for lane in row if row.count(lane) == len(ranks)})
            rotation = itertools.cycle(alone)
            row[:] = [next(rotation) if lane in alone else lane for lane in row]
        given = {lane: starts[lane] if starts and len(ranks) > 1 else 0 for lane in lanes}
        while any(given[lane] < lengths[lane] for lane in lanes):
            for places in zip(*table, strict=True):
                for rank, lane in zip(ranks, places, strict=True):
                    if given[lane] < lengths[lane] and (lane, given[lane]) not in (done or ()):
                        dealt[rank].append((lane, given[lane]))
                    given[lane] += 1
    return dealt


def batches(lanes, size):
    """Each rank's batches of a whole epoch, from each lane's."""
    return [[lanes[lane][n] for lane, n in hand] for hand in hands(list(map(len, lanes)), size)]
