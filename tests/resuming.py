"""Checks of exact resume that many tests share."""

import json
from itertools import islice

import asyncdata as ad


def walk(loader, most=None):
    """The batches of a pass, and the state before each and after the last."""
    batches, states = [], [loader.state_dict()]
    for batch in islice(loader, most):
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    return batches, states


def on_ranks(pipeline, world_size, state=None, most=None, **options):
    """Each rank's batches, up to `most`, and the job's state after them. The ranks do not talk."""
    batches, states = [], []
    for rank in range(world_size):
        with ad.Loader(pipeline, rank=rank, world_size=world_size, **options) as loader:
            if state:
                loader.load_state_dict(state)
            batches.append(list(islice(loader, most)))
            states.append(loader.state_dict())
    return batches, ad.merge_states(states[::-1])


def check_every_save_point(pipeline, **options):
    """Resume from each state, save straight after the load, and resume a second time. Return the batches."""
    with ad.Loader(pipeline, **options) as loader:
        batches, states = walk(loader)
    options.pop("seed", None)
    with ad.Loader(pipeline, **options) as loader:
        for done, state in enumerate(states):
            loader.load_state_dict(state)
            rest, later = walk(loader)
            assert later[0] == state
            assert rest == batches[done:], f"resumed after {done}"
            if rest and done % 3 == 0:
                more = 1 + done % len(rest)
                loader.load_state_dict(later[more])
                assert list(loader) == batches[done + more :], f"resumed after {done}, then {more} more"
    return batches
