"""`asyncdata.testing`."""

import random

import pytest
import torch

import asyncdata as ad
from asyncdata.testing import ResumeError, check_resume

NUMBERS = ad.items(range(40), shuffle=True)


def test_a_sound_pipeline_passes():
    noisy = ad.random_map(
        lambda n, rng: {"x": torch.tensor([n, rng.random(), torch.nan])}, concurrency=3, ordered=False
    )
    check_resume(NUMBERS | ad.shuffle(5) | noisy | ad.batch(8) | ad.collate())


def test_a_generator_that_saves_too_little_is_blamed_at_its_first_bad_save_point():
    @ad.stage
    async def forgetful(numbers):
        seen = 0
        async for n in numbers:
            yield n, (seen := seen + 1)
            numbers.save()

    with pytest.raises(ResumeError, match="after 1 batches differs") as caught:
        check_resume(NUMBERS | ad.map(abs) | forgetful() | ad.map(list) | ad.batch(4))
    assert (caught.value.stage, caught.value.lanes, caught.value.step) == ("forgetful()", 1, 1)


def test_a_late_use_of_a_global_generator_is_blamed_in_its_branch():
    def augment(n):
        return n + (n > 300) * random.random()

    with pytest.raises(ResumeError, match=r"a second run differs.*is map\(augment\)"):
        check_resume(ad.concat(NUMBERS, ad.items(range(400)) | ad.map(augment)) | ad.batch(50), steps=10)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ad.stream(lambda context: range(9), split="self"), "9 items come too often"),
        (ad.stream(range(9)), "split="),
    ],
)
def test_a_stream_that_does_not_split_is_blamed_at_two_lanes(source, message):
    with pytest.raises(ResumeError, match=f"lanes=2, .*{message}.*is stream"):
        check_resume(source | ad.batch(2))


def test_a_stream_that_is_read_unsplit_passes():
    with pytest.warns(UserWarning, match="repeats the work"):
        check_resume(ad.zip(ad.stream(range(4)), ad.items(range(4)) | ad.map(abs)))


def test_objects_are_compared_by_their_fields():
    class Sample:
        def __init__(self, n):
            self.noise = random.random()

        def __repr__(self):
            return "Sample"

    with pytest.raises(ResumeError, match="Sample"):
        check_resume(NUMBERS | ad.map(Sample))
