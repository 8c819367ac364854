import gc
import weakref

import pytest

from asyncdata.runtime.garbage import long_lived


class Cycle:
    def __init__(self):
        self.me = self


def full_collections():
    return gc.get_stats()[2]["collections"]


@pytest.mark.slow
def test_lasting_objects_set_off_no_full_collection_and_are_collected_in_the_end():
    if gc.get_freeze_count():
        pytest.skip("this Python starts with frozen objects")
    count, before, callbacks = len(gc.get_objects()) // 2 + 100_000, full_collections(), list(gc.callbacks)
    with long_lived():
        kept = [Cycle() for _ in range(count)]
    assert full_collections() == before and gc.callbacks == callbacks
    first = weakref.ref(kept[0])
    del kept
    gc.collect()
    assert first() is None


def test_frozen_objects_stay_frozen():
    with long_lived():
        gc.freeze()
        try:
            gc.collect(0)
            assert gc.get_freeze_count()
        finally:
            gc.unfreeze()
