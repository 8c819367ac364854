"""llm.c's and Megatron's files, overlapping windows, and separators."""

import gzip
import random
from itertools import chain, islice

import numpy as np
import pytest
from token_cases import BOS, EOS, llama_like
from token_file_cases import write_llmc, write_megatron

import asyncdata as ad
from asyncdata import cli
from asyncdata.formats import megatron
from asyncdata.testing import check_resume


def lists(arrays):
    return [array.tolist() for array in arrays]


def windows(ids, length, overlap=0, tail="drop"):
    found = [list(ids[at : at + length]) for at in range(0, len(ids), length - overlap)]
    return [each for each in found if len(each) == length or (tail == "keep" and len(each) > overlap)]


def assert_gives(urls, format, wanted, index, **options):
    """In every way that there is to read."""
    plain = ad.read(urls, format, **options)
    assert lists(plain) == wanted
    blocks = ad.read(urls, format, shuffle=True, block_size=90, **options)
    for pipeline in plain, blocks:
        with ad.Loader(pipeline, lanes=3) as loader:
            first = lists(islice(loader, 4))
            loader.load_state_dict(loader.state_dict())
            assert sorted(first + lists(loader)) == sorted(wanted)
    with ad.Loader(plain | ad.repeat(3), lanes=2) as loader:
        assert sorted(lists(loader)) == sorted(wanted * 3)
    records = ad.Records(urls, format, index=index, **options)
    assert lists(records) == wanted
    assert lists(records[n] for n in range(len(wanted))[::-3]) == wanted[::-3]
    with ad.Loader(plain, origins=True) as loader:
        origins = [loader.origins[0][0] for _ in loader]
    assert [tuple(each) for each in origins] == [records.origin(n) for n in range(len(wanted))]


def some_documents(seed, count=25):
    """Some have several sequences, some none, and some an empty one."""
    rng, ids = random.Random(seed), iter(range(1000 * seed + 1, 1 << 16))
    return [
        [list(islice(ids, rng.choice([0, 1, 4, 9]))) for _ in range(rng.choice([0, 1, 1, 3]))]
        for _ in range(count)
    ]


def whole(documents):
    return [ids for document in documents if (ids := list(chain(*document)))]


@pytest.mark.parametrize(
    ("magic", "version", "overlap", "tail"),
    [
        (20240520, 1, 1, "keep"),
        pytest.param(20240801, 7, 0, "drop", marks=pytest.mark.slow),
        pytest.param(20240801, 7, 7, "keep", marks=pytest.mark.slow),
        pytest.param(20240520, 1, 5, "drop", marks=pytest.mark.slow),
    ],
)
def test_llmc(magic, version, overlap, tail, tmp_path):
    path = write_llmc(tmp_path / "a.bin", range(100), magic, version)
    format, wanted = ad.Tokens(length=9, overlap=overlap, tail=tail), windows(range(100), 9, overlap, tail)
    assert_gives(path, format, wanted, tmp_path / "index")
    (tmp_path / "a.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert lists(ad.read(tmp_path / "a.gz", format)) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["drop", "keep"])
@pytest.mark.parametrize("count", [0, 2, 3, 4, 5, 6, 7, 8])
def test_overlap_at_the_end_of_a_file(count, tail, tmp_path):
    np.arange(count, dtype="<u2").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.arange(count, dtype=">u2"))
    write_llmc(tmp_path / "c.bin", range(30))
    wanted = windows(range(count), 5, 3, tail) * 2 + windows(range(30), 5, 3, tail)
    assert_gives(tmp_path / "*.*", ad.Tokens("uint16", 5, 3, tail=tail), wanted, tmp_path / "index")


@pytest.mark.parametrize(
    ("header", "dtype", "message"),
    [
        ({}, "uint32", "holds uint16"),
        ({"count": 11}, None, "cut short"),
        ({"count": 9}, None, "counts 9 tokens"),
        ({"magic": 20240522}, "uint16", "evaluation"),
        ({"version": 2}, "uint16", "version 2"),
    ],
)
def test_a_wrong_llmc_header_raises(header, dtype, message, tmp_path):
    path, format = write_llmc(tmp_path / "a.bin", range(10), **header), ad.Tokens(dtype, 4)
    for data in ad.read(path, format), ad.Records(path, format, index=tmp_path / "index"):
        with pytest.raises(ad.FormatError, match=message):
            list(data)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("", None),
        ("*.bin", ad.Tokens(length=5, overlap=1)),
        pytest.param("*", ad.Tokens(), marks=pytest.mark.slow),
        pytest.param("*.bin", None, marks=pytest.mark.slow),
        pytest.param("", ad.Tokens(length=5, overlap=1), marks=pytest.mark.slow),
    ],
)
def test_megatron(name, format, tmp_path, monkeypatch):
    monkeypatch.setattr(megatron, "PAGE", 3)
    (data := tmp_path / "data").mkdir()
    wanted = []
    for n, (dtype, count) in enumerate([("uint16", 25), ("int32", 0), ("int32", 25)]):
        write_megatron(data / f"{n}.bin", documents := some_documents(n, count), dtype)
        ids = list(chain(*whole(documents)))
        wanted += windows(ids, 5, 1) if format and format.length else whole(documents)
    assert_gives(data / name, format, wanted, tmp_path / "index")


@pytest.mark.slow
def test_megatron_in_a_bucket(store, tmp_path):
    path = write_megatron(tmp_path / "a.bin", documents := some_documents(1))
    for each in path, path.with_suffix(".idx"):
        store.put(f"data/{each.name}", each.read_bytes())
    for name in "data/", "data/a.bin":
        assert_gives(store.url(name), ad.Tokens(), whole(documents), tmp_path / "index", **store.options)


@pytest.mark.slow
def test_megatron_with_workers_and_global_batches(tmp_path):
    path = write_megatron(tmp_path / "a.bin", documents := some_documents(1))
    check_resume(ad.read(path) | ad.pack(8, eos=0, position_ids=True))
    shuffled = ad.items(ad.Records(path, index=tmp_path / "index"), shuffle=True)
    for source, lanes in (ad.read(path), 2), (shuffled, None):
        with ad.Loader(
            source | ad.batch(2), workers=2, lanes=lanes, global_batch=4, uneven="allow"
        ) as loader:
            assert sorted(lists(chain(*loader))) == whole(documents)


def test_records_notices_a_new_megatron_index(tmp_path):
    path = write_megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]])
    assert lists(ad.Records(path, index=tmp_path / "index")) == [[1, 2], [3]]
    write_megatron(tmp_path / "b.bin", [[[1]], [[2, 3]]]).with_suffix(".idx").replace(tmp_path / "a.idx")
    assert lists(ad.Records(path, index=tmp_path / "index")) == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "cut short"),
        (".idx", lambda data: data[:-8], "cut short"),
        (".idx", lambda data: data[:34] + b"\1" + data[35:], "disagree"),
        (".idx", lambda data: data[:-8] + (1).to_bytes(8, "little"), "do not cover"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "not one of token ids"),
        (".idx", lambda data: b"other", "not Megatron's"),
    ],
)
def test_a_damaged_megatron_pair_raises(suffix, change, message, tmp_path):
    path = write_megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]])
    path.with_suffix(suffix).write_bytes(change(path.with_suffix(suffix).read_bytes()))
    for data in ad.read(path), ad.Records(path, index=tmp_path / "index"):
        with pytest.raises(ad.FormatError, match=message):
            list(data)


def test_what_would_be_misread_is_refused_even_under_skip(tmp_path):
    write_megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]], "int32")
    np.arange(8, dtype="<u2").tofile(tmp_path / "bare.bin")
    for name, format, message in [
        ("a.bin", ad.Tokens("uint16", 2), "holds int32"),
        ("a.idx", ad.Tokens("uint16", 2), "index of a Megatron"),
        ("bare.bin", ad.Tokens(length=2), "its type"),
        ("bare.bin", ad.Tokens("uint16"), "where documents end"),
    ]:
        with pytest.raises(ad.FormatError, match=message):
            list(ad.read(tmp_path / name, format, on_error=ad.Skip(max_fraction=1)))


def test_an_id_beyond_int64_raises(tmp_path):
    (ids := np.array([1, 2, 1 << 63, 4, 5, 6], np.uint64)).tofile(path := tmp_path / "a.bin")
    format = ad.Tokens("uint64", 2)
    for data in ad.read(path, format), ad.Records(path, format, index=tmp_path), ad.items([ids]) | ad.pack(2):
        with pytest.raises((ad.FormatError, ValueError), match="does not fit int64"):
            list(data)
    assert lists(ad.read(path, format, on_error=ad.Skip(max_fraction=1))) == [[1, 2], [5, 6]]


def field(blocks, name="input_ids"):
    return lists(block[name] for block in blocks)


def test_positions_restart_at_the_separators_of_token_files(tmp_path):
    path = write_llmc(tmp_path / "a.bin", [5, 6, 9, 7, 8, 8, 8, 9, 5, 5, 9, 4, 4])
    pack = ad.pack(6, eos=9, position_ids=True)
    blocks = list(ad.read(path, ad.Tokens(length=4, tail="keep")) | pack)
    assert field(blocks) == [[5, 6, 9, 7, 8, 8], [8, 9, 5, 5, 9, 4], [4, 9, 9, 9, 9, 9]]
    assert field(blocks, "position_ids") == [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 0], [0, 0, 1, 2, 3, 4]]
    shuffled = ad.items(ad.Records(path, ad.Tokens(length=6), index=tmp_path), shuffle=True) | pack
    assert sorted(field(shuffled, "position_ids")) == sorted(field(blocks[:2], "position_ids"))


def test_a_masked_row_is_one_document_whatever_it_holds():
    rows = [{"input_ids": [1, 9, 2], "loss_mask": [0, 1, 1]}, [3, 9, 4, 9]]
    blocks = list(ad.items(rows) | ad.pack(8, eos=9, position_ids=True))
    assert field(blocks) == [[1, 9, 2, 9, 3, 9, 4, 9]]
    assert field(blocks, "position_ids") == [[0, 1, 2, 3, 0, 1, 0, 1]]


def tokenized(texts, **options):
    return ad.items(texts) | ad.tokenize(llama_like(**options))


@pytest.mark.parametrize("ends", [False, True])
def test_each_document_ends_with_one_eos_by_default(ends):
    texts = tokenized(["w5", "w6</s>"], ends=ends) | ad.filter(len) | ad.prefetch(1)
    mixture = ad.mix([texts, tokenized(["w7"])], [1, 1], until="each_once") | ad.shuffle(2)
    [block] = field(mixture | ad.pack(9))
    assert sorted(windows(block, 3)) == [[BOS, n, EOS] for n in (5, 6, 7)]


def test_none_means_no_separator():
    assert field(tokenized(["w5", "w6"]) | ad.pack(4, eos=None)) == [[BOS, 5, BOS, 6]]


def test_masked_rows_that_no_template_has_ended_get_the_eos_whether_or_not_it_is_named():
    rows = tokenized(["w5", "w6"]) | ad.map(
        lambda ids: {"input_ids": ids, "assistant_masks": [ids[1] - 5, 1]}
    )
    assert field(rows | ad.pack(6)) == field(rows | ad.pack(6, eos=EOS)) == [[BOS, 5, EOS, BOS, 6, EOS]]


def test_a_doubtful_eos_is_refused():
    import tokenizers

    other = tokenizers.Tokenizer.from_str(llama_like().to_str().replace("</s>", "<end>"))
    mixture = ad.concat(tokenized(["w5"]), ad.items(["w6"]) | ad.tokenize(other))
    with pytest.raises(ValueError, match=r"disagree.*eos=None"):
        mixture | ad.pack(4)
    (other := llama_like()).add_special_tokens(["<|endoftext|>"])
    with pytest.raises(ValueError, match=r"several.*eos=None"):
        ad.items(["w6"]) | ad.tokenize(other) | ad.pack(4)


@pytest.mark.slow
def test_a_transformers_tokenizer_names_its_eos():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=llama_like(), eos_token="w9")
    assert field(ad.items(["w5"]) | ad.tokenize(tokenizer, special_tokens=False) | ad.pack(2)) == [[5, 9]]


@pytest.mark.slow
def test_a_manifest_of_megatron_files(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_megatron(data / "a.bin", documents := some_documents(1))
    for name in "", "*.bin":
        cli.main(["index", str(data / name), "--manifest", str(tmp_path / "data.manifest")])
        assert_gives(tmp_path / "data.manifest", None, whole(documents), tmp_path / "index")


def test_whole_documents_end_with_one_eos_too():
    texts = tokenized(["w5", "w6</s>"])
    chat = tokenized(["w7"]) | ad.map(lambda ids: {"input_ids": ids, "assistant_masks": [0, 1]})
    assert field(ad.concat(texts, chat) | ad.pack(9, split=False)) == [
        [BOS, 5, EOS, BOS, 6, EOS, BOS, 7, EOS]
    ]


def test_windows_get_no_eos_that_would_cut_their_documents(tmp_path):
    np.arange(8, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    windows = ad.read(path, ad.Tokens("uint16", 4))
    with pytest.raises(ValueError, match="needs whole documents"):
        windows | ad.pack(10, split=False, eos=EOS)
    with pytest.raises(ValueError, match="Pack each branch"):
        ad.concat(windows, tokenized(["w5"])) | ad.pack(4)
    packed = ad.concat(windows | ad.pack(4), tokenized(["w5 w6"]) | ad.pack(4))
    assert field(packed) == [[0, 1, 2, 3], [4, 5, 6, 7], [BOS, 5, 6, EOS]]
