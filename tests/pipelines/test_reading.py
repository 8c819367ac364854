"""`read`, `files` and `fetch`, from every store."""

import gzip
import json
import os
import random
from itertools import islice

import pytest
from pacing import seeds
from resuming import check_every_save_point, walk
from samples import jsonl_of, tar_of

import asyncdata as ad


def encode(extension, ids):
    if extension.endswith(".gz"):
        return gzip.compress(encode(extension.removesuffix(".gz"), ids))
    return tar_of({f"{n}.cls": b"1" for n in ids}) if extension == "tar" else jsonl_of(ids)


def id_of(record):
    return int(record["__key__"] if isinstance(record, dict) else record)


def in_turn(files, width):
    """The model of interleaving: a file that has ended gives its turn to the next unopened one."""
    waiting, out = [list(file) for file in files], []
    turns, waiting = waiting[:width], waiting[width:]
    while turns:
        if file := turns.pop(0):
            out.append(file.pop(0))
            turns.append(file)
        elif waiting:
            turns.insert(0, waiting.pop(0))
    return out


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_random_files_give_the_models_records_and_resume_anywhere(tmp_path, seed):
    rng = random.Random(seed)
    files = [range(100 * n, 100 * n + rng.choice([0, 1, 4, 9])) for n in range(rng.randint(1, 7))]
    for n, ids in enumerate(files):
        extension = rng.choice(["tar", "tar.gz", "jsonl", "jsonl.gz", "txt"])
        (tmp_path / f"{n}.{extension}").write_bytes(encode(extension, ids))
    width = rng.randint(1, 4)
    assert check_every_save_point(ad.read(tmp_path, interleave=width) | ad.map(id_of)) == in_turn(
        files, width
    )
    shuffled = ad.read(tmp_path, shuffle_files=True) | ad.shuffle(3) | ad.map(id_of)
    assert sorted(check_every_save_point(shuffled, seed=seed)) == in_turn(files, 1)


def put_shards(store, count=3, each=6):
    for n in range(count):
        store.put(f"data/{n}.jsonl", jsonl_of(range(n * each, (n + 1) * each)))


def shards(url, **options):
    return ad.read(url, shuffle_files=True, **options) | ad.shuffle(4) | ad.batch(3)


@pytest.mark.quick_cases(3)
def test_every_store_resumes_anywhere(store):
    put_shards(store)
    batches = check_every_save_point(shards(store.url("data/"), **store.options))
    assert sorted(n for batch in batches for n in batch) == list(range(18))


@pytest.mark.quick_cases(3)
def test_loose_objects_are_fetched_with_the_options_that_listed_them(store):
    for n in range(8):
        store.put(f"{n}.bin", bytes([n]) * n)
    source = ad.files(store.url("*.bin"), shuffle=True, **store.options)
    assert len(ad.Loader(source | ad.fetch() | ad.batch(3))) == 3
    blobs = check_every_save_point(source | ad.fetch())
    assert {blob.url: blob.data for blob in blobs} == {
        store.url(f"{n}.bin"): bytes([n]) * n for n in range(8)
    }


def test_fetch_adds_bytes_to_rows_and_skips_only_when_told(store):
    store.put("there", b"bytes")
    rows = ad.items([{"url": store.url("missing")}, {"url": store.url("there")}])
    found = list(rows | ad.fetch("url", into="image", on_error=ad.Skip(), **store.options))
    assert found == [{"url": store.url("there"), "image": b"bytes"}]
    with pytest.raises(ad.StorageError, match="missing"):
        list(rows | ad.fetch("url", **store.options))


def test_a_state_loads_after_the_data_has_moved_to_a_folder(store, tmp_path_factory):
    put_shards(store)
    batches, states = walk(ad.Loader(shards(store.url("data/"), **store.options)))
    folder = tmp_path_factory.mktemp("moved")
    for n in range(3):
        (folder / f"{n}.jsonl").write_bytes(jsonl_of(range(n * 6, n * 6 + 6)))
    loader = ad.Loader(shards(folder))
    loader.load_state_dict(states[2])
    assert list(loader) == batches[2:]


def test_added_files_wait_for_the_next_epoch_and_removed_ones_are_refused(tmp_path):
    for n in (0, 2):
        (tmp_path / f"{n}.jsonl").write_bytes(jsonl_of(range(n * 6, n * 6 + 6)))
        os.utime(tmp_path / f"{n}.jsonl", (1e9, 1e9))
    batches, states = walk(ad.Loader(shards(tmp_path)))
    (tmp_path / "1.jsonl").write_bytes(jsonl_of(range(6, 12)))
    loader = ad.Loader(shards(tmp_path))
    loader.load_state_dict(states[1])
    with pytest.warns(UserWarning, match="newer than the state"):
        assert walk(loader) == (batches[1:], states[1:])
    assert sorted(n for batch in loader for n in batch) == list(range(18))

    (tmp_path / "0.jsonl").unlink()
    loader = ad.Loader(shards(tmp_path))
    loader.load_state_dict(states[1])
    with pytest.raises(ad.StateError, match="does not fit read"):
        list(loader)
    assert loader.state_dict() == states[1]


@pytest.mark.parametrize("store", ["s3-obstore", "s3-fsspec"], indirect=True)
def test_no_credential_reaches_a_state_repr_or_error(store):
    store.put("data/0.jsonl", b"1\n2\n3\n{oops\n")
    options = {**store.options.get("storage_options", {}), "key": "my-key-id", "secret": "my-secret"}
    loader = ad.Loader(ad.read(store.url("data/"), storage_options=options))
    with pytest.raises(ad.FormatError) as caught:
        list(loader)
    text = json.dumps(loader.state_dict()) + repr(loader) + str(caught.getrepr(style="native"))
    assert "my-secret" not in text
    assert "my-key-id" not in text


@pytest.mark.parametrize(
    ("name", "spoil", "place"),
    [
        ("1.tar", lambda data: data[:20_000], "byte"),
        ("1.jsonl.gz", lambda data: data[:-12], "byte"),
        ("1.jsonl", lambda data: data.replace(b"130\n", b"13x\n"), "line 31"),
    ],
)
@pytest.mark.quick_cases(5)
def test_damage_follows_the_complete_batches_and_leaves_the_state_usable(store, name, spoil, place):
    store.put("0.jsonl", jsonl_of(range(100)))
    store.put(name, spoil(encode(name[2:], range(100, 150))))
    pipeline = ad.read(store.url(""), **store.options) | ad.map(id_of) | ad.batch(7)
    loader, seen = ad.Loader(pipeline), []
    with pytest.raises(ad.FormatError, match=f"{name}, .*{place}"):
        for batch in loader:
            seen += batch
    assert len(seen) >= 112
    assert seen == list(range(len(seen)))
    with pytest.raises(ad.FormatError, match=name):
        loader.load_state_dict(loader.state_dict())
        next(iter(loader))
    skipping = ad.Loader(
        ad.read(store.url(""), on_error=ad.Skip(), **store.options) | ad.map(id_of) | ad.batch(1)
    )
    skipping.load_state_dict(loader.state_dict())
    rest = [n for [n] in skipping]
    assert seen + rest == list(ad.read(store.url(""), on_error=ad.Skip(), **store.options) | ad.map(id_of))


@pytest.mark.quick_cases(3)
def test_an_object_replaced_mid_read_is_an_error(store):
    store.put("big.txt", (b"a" * 999 + b"\n") * 3000)
    lines = iter(ad.Loader(ad.read(store.url("big.txt"), **store.options), memory="128KiB"))
    seen = list(islice(lines, 5))
    store.put("big.txt", (b"b" * 999 + b"\n") * 3000)
    if store.kind == "hf":  # Its link to the listed version lasts.
        seen.extend(lines)
        assert len(seen) == 3000
    else:
        with pytest.raises(ad.StorageError, match=r"big\.txt"):
            seen.extend(lines)
    assert set(seen) == {"a" * 999}


def test_a_pattern_that_matches_nothing_is_an_error(store):
    store.put("a.jsonl", b"1\n")
    with pytest.raises(ad.StorageError, match=r"\*\.tar"):
        list(ad.read(store.url("*.tar"), **store.options))


def test_a_stray_file_is_reported_before_the_first_record(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n")
    (tmp_path / "z.md").write_text("notes")
    with pytest.raises(ad.FormatError, match=r"z\.md: cannot tell the format"):
        next(iter(ad.read(tmp_path)))


def test_a_local_file_written_again_with_the_same_bytes_warns(tmp_path):
    (path := tmp_path / "a.txt").write_text("1\n2\n")
    os.utime(path, (1e9, 1e9))
    state = walk(ad.Loader(ad.read(path)), 1)[1][-1]
    path.write_text("1\n2\n")
    loader = ad.Loader(ad.read(path))
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="written since"):
        list(loader)
