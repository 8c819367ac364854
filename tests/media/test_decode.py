"""`decode` with `Image`: draws, threads, the batch's buffer, cells and mistaken names."""

import io
import os
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from resuming import check_every_save_point, walk
from samples import tar_of

import asyncdata as ad
from asyncdata.runtime.cores import rank_cores
from asyncdata.stages import decode as decoding

CROP = ad.Image(96, crop="random", flip=True)


def encoded(pixels, format="JPEG", **options):
    Pillow.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def photo(seed):
    small = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return np.array(Pillow.fromarray(small).resize((160, 120), Pillow.BILINEAR))


PHOTOS = [encoded(photo(n)) for n in range(4)]
SAMPLES = [{"__key__": str(n), "jpg": PHOTOS[n % 4], "cls": b"%d" % n} for n in range(50)]


def listed(batch):
    return batch["cls"].tolist(), [hash(image.numpy().tobytes()) for image in batch["jpg"]]


def training(*between):
    pipeline = ad.items(SAMPLES) | ad.shuffle(9) | ad.decode(image=CROP)
    for stage in between:
        pipeline |= stage
    return pipeline | ad.batch(12) | ad.collate()


def test_crops_are_those_of_single_samples_and_resume_exactly():
    batches = check_every_save_point(training() | ad.map(listed))
    singly = list(ad.items(SAMPLES) | ad.shuffle(9) | ad.decode(image=CROP, concurrency=1))
    assert [n for _, hashes in batches for n in hashes] == [
        hash(sample["jpg"].tobytes()) for sample in singly
    ]
    assert len({n for _, hashes in batches for n in hashes}) == 50
    with ad.Loader(training() | ad.map(listed)) as loader:
        assert list(loader) == batches != list(loader)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_workers_give_the_same_pixels_and_states(workers):
    with ad.Loader(training()) as plain, ad.Loader(training(), workers=workers) as loader:
        (wanted, wanted_states), (batches, states) = walk(plain), walk(loader)
    assert (list(map(listed, batches)), states) == (list(map(listed, wanted)), wanted_states)


@pytest.mark.parametrize("options", [{"retries": 1}, {"executor": "process"}, {"ordered": False}], ids=str)
def test_the_options_of_map_change_no_crop(options):
    found, wanted = (ad.items(SAMPLES[:5]) | ad.decode(image=CROP, **each) for each in (options, {}))
    assert {s["cls"]: s["jpg"].tobytes() for s in found} == {s["cls"]: s["jpg"].tobytes() for s in wanted}


def test_a_random_crop_is_in_the_fingerprint_as_it_changes_later_shuffles():
    state = ad.Loader(ad.items(SAMPLES) | ad.decode() | ad.shuffle(5)).state_dict()
    ad.Loader(ad.items(SAMPLES) | ad.decode(image=ad.Image(8)) | ad.shuffle(5)).load_state_dict(state)
    with pytest.raises(ad.StateError, match="decode's random"):
        ad.Loader(ad.items(SAMPLES) | ad.decode(image=CROP) | ad.shuffle(5)).load_state_dict(state)


def test_a_photo_and_its_mask_get_the_same_crop():
    png = encoded(photo(0), "PNG")
    mask = ad.Image(96, crop="random", flip=True, mode="raw")
    for sample in ad.items([{"png": png, "seg.png": png}] * 10) | ad.decode(image=CROP, **{"seg.png": mask}):
        assert np.abs(sample["png"].astype(int) - sample["seg.png"]).max() < 16


def test_pixels_are_decoded_into_the_batch_itself():
    rows = []
    batches = list(training(ad.map(lambda sample: rows.append(sample["jpg"]) or sample)))
    images = [image for batch in batches for image in batch["jpg"]]
    assert [image.data_ptr() for image in images] == [row.ctypes.data for row in rows]


@pytest.mark.parametrize(
    "change", [np.fliplr, np.negative, lambda image: image.swapaxes(0, 1), lambda image: image[:90]]
)
def test_a_function_after_decode_may_give_any_view_or_copy(change):
    def changed(sample):
        return {**sample, "jpg": change(sample["jpg"])}

    for batch, plain in zip(training(ad.map(changed)), training(), strict=True):
        np.testing.assert_array_equal(batch["jpg"], [change(image) for image in plain["jpg"].numpy()])


def test_one_image_in_two_fields_gives_two_tensors():
    for batch in training(ad.map(lambda sample: {"input": sample["jpg"], "target": sample["jpg"]})):
        batch["input"].zero_()
        assert batch["target"].any()


def test_buffers_are_used_again_but_never_while_a_part_is_held():
    pipeline = ad.items(SAMPLES) | ad.repeat(30) | ad.decode(image=ad.Image(96)) | ad.batch(10) | ad.collate()
    held, addresses = [], set()
    for step, batch in enumerate(pipeline):
        addresses.add(batch["jpg"].data_ptr())
        if step % 31 == 0:
            held.append((part := batch["jpg"][3, 5:].numpy(), part.copy()))
    assert all(np.array_equal(*pair) for pair in held)
    assert len(addresses) < 75


def test_a_cut_image_is_named_or_skipped(tmp_path):
    members = {f"{n}.jpg": PHOTOS[n % 4][: 700 if n == 13 else None] for n in range(30)}
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    source, batching = ad.read(tmp_path / "a.tar"), ad.batch(10) | ad.collate()
    with pytest.raises(ad.FormatError, match=r"(?s)'jpg' cannot be decoded: .* cut.*'13' of .*a\.tar"):
        list(source | ad.decode(image=ad.Image(96)) | batching)
    kept = torch.cat(
        [b["jpg"] for b in source | ad.decode(image=ad.Image(96), on_error=ad.Skip()) | batching]
    )
    np.testing.assert_array_equal(kept, [ad.Image(96)(PHOTOS[n % 4]) for n in range(30) if n != 13])


def test_a_plain_decode_turns_photos_upright_and_decodes_the_hubs_cells():
    (exif := Pillow.Exif())[274] = 6
    sideways = encoded(photo(0), exif=exif)
    row = {
        "photo.jfif": sideways,
        "image": {"bytes": sideways, "path": None},
        "views": [{"bytes": PHOTOS[0], "path": "a.JPG"}] * 2,
        "audio": {"bytes": b"RIFF", "path": "a.wav"},
        "elsewhere": {"bytes": None, "path": "a.jpg"},
    }
    [found] = ad.items([row]) | ad.decode()
    assert found["photo.jfif"].shape == found["image"].shape == (160, 120, 3)
    assert [view.shape for view in found["views"]] == [(120, 160, 3)] * 2
    assert (found["audio"], found["elsewhere"]) == (row["audio"], row["elsewhere"])
    [found] = ad.items([row]) | ad.decode(wav=len, image=None)
    assert (found["audio"], found["image"]) == (4, row["image"])


def test_lists_of_bytes_and_cells_without_a_path_are_decoded():
    cell, tiny = {"bytes": PHOTOS[0]}, ad.Image(4)
    row = {"views.jpg": [None, PHOTOS[0]], "cell": cell, "cells": [None, cell], "txt": [b"a"], "ids": [b"ab"]}
    [found] = ad.items([row]) | ad.decode(image=tiny, ids=len)
    assert found["views.jpg"][1].shape == found["cell"].shape == found["cells"][1].shape == (4, 4, 3)
    assert (found["views.jpg"][0], found["cells"][0], found["txt"], found["ids"]) == (None, None, [b"a"], [2])
    with pytest.raises(ad.Error, match="stay bytes: 'views'"):
        list(ad.items([{"views": [PHOTOS[0]]}]) | ad.decode(image=tiny))
    with pytest.raises(ad.FormatError, match=r"'image'.*only the path 'a\.jpg'"):
        list(ad.items([{"image": {"bytes": None, "path": "a.jpg"}}]) | ad.decode(image=tiny))


def test_a_misplaced_media_decoder_is_told_where_it_belongs(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"x")
    for source in ad.files(tmp_path), ad.files(tmp_path) | ad.fetch(), ad.items([{"mp4": b"x"}]):
        with pytest.raises(TypeError, match=r"decode\(video=Video\(2\)\)"):
            list(source | ad.map(ad.Video(2)))
    with pytest.raises(TypeError, match="not the class itself"):
        ad.decode(image=ad.Image)


@pytest.mark.parametrize("count", [1, 5000])
def test_a_decoder_that_matches_nothing_is_refused_before_the_first_sample(count):
    samples = ad.stream([{"pcm": b"x", "cls": b"1"}] * count)
    with pytest.raises(ad.Error, match=r"given \['audio'\].*stay bytes: 'pcm'\."):
        (samples | ad.decode(audio=len)).peek(1)
    assert len(list(samples | ad.decode(audio=len, pcm=None))) == count


def test_audio_and_video_stand_for_their_files_and_otherwise_leave_them():
    row = {
        "a.FLAC": b"x",
        "mp4": b"x",
        "speech": {"bytes": b"RIFF....WAVE", "path": None},
        "film": {"bytes": b"....ftypisom", "path": None},
    }
    assert list(ad.items([row]) | ad.decode()) == [row]
    [found] = ad.items([row]) | ad.decode(audio=len, video=bool)
    assert found == {"a.FLAC": 1, "mp4": True, "speech": 12, "film": True}


def test_a_spare_or_seldom_matching_decoder_is_fine():
    samples = [{"jpg": b"xy", "pkl": b"."}] * 3
    assert (ad.items(samples) | ad.decode(jpg=len, png=len)).peek(1) == [{"jpg": 2, "pkl": b"."}]
    seldom = ad.stream([{"pkl": b"."}] * 20 + samples + [{"pkl": b"."}] * 3) | ad.decode(jpg=len)
    assert len(check_every_save_point(seldom)) == 26


def test_images_use_the_ranks_cores_and_a_users_decoder_one(monkeypatch):
    monkeypatch.setattr(decoding, "rank_cores", lambda: 3)
    together, alone, plain = threading.Barrier(3, timeout=30), threading.Lock(), ad.Image.decode

    def meeting(self, *args):
        together.wait()
        return plain(self, *args)

    def label(data):
        assert alone.acquire(blocking=False)
        time.sleep(0.01)
        alone.release()

    monkeypatch.setattr(ad.Image, "decode", meeting)
    assert len(list(ad.items(SAMPLES[:3]) | ad.decode(image=CROP, cls=label))) == 3


def test_a_rank_takes_its_share_of_the_host(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: "max 100000")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert rank_cores() == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    assert rank_cores() == 6
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: "1600000 100000")
    assert rank_cores() == 2


@pytest.mark.parametrize("absent", [None, {"bytes": None, "path": None}, {"bytes": None, "path": "b.txt"}])
def test_a_list_of_cells_is_decoded_even_if_its_first_has_no_bytes(absent):
    rows = ad.items([{"pages": [absent, {"bytes": b"x", "path": "a.txt"}]}])
    assert list(ad.Loader(rows | ad.decode())) == [{"pages": [absent, "x"]}]
    assert list(ad.Loader(rows | ad.decode(pages=len))) == [{"pages": [absent, 1]}]
