"""A fixed amount of pure-Python work."""

import time


def spin(rounds: int) -> int:
    value = 0
    for _ in range(rounds):
        value = (31 * value + 7) % 1009
    return value


def rounds_for(seconds: float) -> int:
    """The rounds that take about this much of a core."""
    trial, costs = 50_000, []
    for _ in range(5):
        began = time.thread_time()
        spin(trial)
        costs.append(time.thread_time() - began)
    return round(trial * seconds / min(costs))
