"""The pipelines of saved_states/mixtures-1 and schedules-1, and how many batches each had given."""

import asyncdata as ad


def sources():
    return {name: ad.items([f"{name}{n}" for n in range(count)]) for name, count in (("a", 150), ("b", 30))}


def cases(weights):
    """By name: the pipeline, the loader's options, and the batches before the state."""
    plain = ad.mix(sources(), weights, until="forever")
    sized = ad.mix(sources(), weights, until="forever", size=len)
    finite = ad.mix(sources(), weights, until="each_once")
    return {
        "plain": (plain | ad.batch(4), {"lanes": 2}, 10),
        "shuffled": (plain | ad.shuffle(20) | ad.batch(4), {}, 10),
        "sized": (sized | ad.shuffle(20) | ad.batch(4), {}, 10),
        "rounds": (finite | ad.batch(4), {"steps_per_epoch": 500}, 50),
    }
