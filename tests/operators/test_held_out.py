"""What is held out stays out of training, and what `zip` pairs stays together."""

import gzip

import pytest
from resuming import check_every_save_point, on_ranks

import asyncdata as ad

NUMBERS = ad.items(range(20))
SHUFFLED = {
    "items": ad.items(range(20), shuffle=True),
    "shuffle": NUMBERS | ad.shuffle(5) | ad.map(abs),
    "files": ad.files("*.txt", shuffle=True),
    "shuffle_files": ad.read("*.txt", shuffle_files=True),
    "mix": ad.mix([NUMBERS, NUMBERS], [1, 2], until="each_once"),
}


@pytest.mark.parametrize("stage", [ad.skip(5), ad.take(every=2)], ids=repr)
@pytest.mark.parametrize("name", SHUFFLED)
def test_leaving_out_places_of_a_changing_order_is_refused(name, stage):
    with pytest.raises(ValueError, match=r"split\(.*shuffled=True"):
        SHUFFLED[name] | stage


def test_a_skip_after_a_shuffle_may_be_meant():
    data = SHUFFLED["items"]
    assert list(data | ad.take(5)) + list(data | ad.skip(5, shuffled=True)) == list(data)


def test_a_random_map_moves_nothing():
    loader = ad.Loader(NUMBERS | ad.random_map(lambda n, rng: n) | ad.skip(15) | ad.shuffle(3))
    assert sorted(loader) == sorted(loader) == list(range(15, 20))


def test_a_split_needs_a_key_or_by_place():
    with pytest.raises(ValueError, match=r"needs key=.*by_place=True"):
        ad.split([9, 1])
    with pytest.raises(ValueError, match="not both"):
        ad.split([9, 1], key=str, by_place=True)


@pytest.fixture
def texts(tmp_path):
    def read(*contents, extension="txt", format=None):
        for n, content in enumerate(contents):
            data = content.encode()
            (tmp_path / f"{n}.{extension}").write_bytes(gzip.compress(data) if "gz" in extension else data)
        return [ad.read(tmp_path / f"{n}.{extension}", format) for n in range(len(contents))]

    return read


@pytest.mark.parametrize("extension", ["txt", "txt.gz", "jsonl", "csv"])
def test_a_blank_line_on_one_side_is_refused_before_a_wrong_pair(texts, extension):
    head = "text\n" * (extension == "csv")
    sides, seen = texts(head + "1\n2\n\n4\n5\n", head + "1\n2\n3\n4\n\n", extension=extension), []
    with pytest.raises(ad.FormatError, match=rf"0\.{extension}, line {3 + bool(head)},.*keep_blank"):
        seen.extend(ad.zip(*sides))
    assert [left == right for left, right in seen] == [True, True]
    assert len(list(ad.zip(*sides, aligned=False))) == 4


def test_blank_lines_can_be_kept(texts):
    sides = texts("a\n\nc\nd\n", "A\nB\nC\n\n", format=ad.Lines(keep_blank=True))
    assert list(ad.zip(*sides) | ad.filter(all)) == [("a", "A"), ("c", "C")]


def test_blank_lines_that_shift_nothing_are_passed_over(texts):
    left, right, gappy = texts("a\nb\n\n\n", "A\nB", "a\n\nb\n")
    assert check_every_save_point(ad.zip(left, right)) == [("a", "A"), ("b", "B")]
    assert list(ad.zip(gappy, gappy | ad.map(str.upper))) == [("a", "A"), ("b", "B")]
    assert list(ad.zip(gappy, ad.items([0]) | ad.repeat())) == [("a", 0), ("b", 0)]


def test_a_blank_line_between_files_is_refused(texts, tmp_path):
    texts("a\n\n", "c\n")
    with pytest.raises(ad.FormatError, match="blank"):
        list(ad.zip(ad.read(tmp_path / "*.txt"), ad.items("AB")))


@pytest.mark.parametrize("then", [ad.map(str), ad.repeat()], ids=repr)
@pytest.mark.parametrize(
    "side",
    [
        NUMBERS | ad.map(str, on_error=ad.Skip()),
        NUMBERS | ad.filter(bool),
        NUMBERS | ad.split([1, 1], key=str)[0],
        NUMBERS | ad.split([1, 1], by_place=True)[0],
        NUMBERS | ad.bucket(50, length=int) | ad.unbatch(),
        ad.read("*.txt", on_error=ad.Skip()),
        ad.read("*.txt", interleave=2),
        *SHUFFLED.values(),
    ],
    ids=repr,
)
def test_a_side_that_drops_or_moves_items_is_refused(side, then):
    with pytest.raises(ValueError, match="aligned=False"):
        ad.zip(NUMBERS | then, side | then)


def test_sides_that_drop_and_move_alike_stay_together():
    odd = NUMBERS | ad.filter(lambda n: n % 2)
    for sides in (
        [odd | ad.map(abs, concurrency=3, ordered=False), odd],
        [ad.items(range(20), shuffle=True) | ad.shuffle(4) for _ in range(2)],
    ):
        assert {left - right for left, right in ad.zip(*sides)} == {0}
    with pytest.raises(ValueError, match=r"shuffle\(4\) drops or moves"):
        ad.zip(NUMBERS | ad.shuffle(4), NUMBERS | ad.shuffle(5))


def test_unequal_inputs_raise_unless_the_shortest_is_asked_for(texts):
    with pytest.raises(ValueError, match=r"20 items.*3 items.*shortest=True"):
        on_ranks(ad.zip(NUMBERS, ad.items("abc")), 2, most=1)
    sides = texts("a\nb\n", "A\n")
    with pytest.raises(ValueError, match=r"1\.txt.* has ended before .*0\.txt"):
        list(ad.zip(*sides))
    assert list(ad.zip(*sides, shortest=True)) == [("a", "A")]


@pytest.mark.parametrize(
    "sides",
    [
        [ad.read(f"{name}?.txt", shuffle_files=True) for name in ("source", "target")],
        [ad.read(f"{name}?.txt", interleave=2) for name in ("source", "target")],
        [NUMBERS | ad.shuffle(4) | ad.batch(2), NUMBERS | ad.batch(2) | ad.shuffle(4)],
        [ad.concat(NUMBERS | ad.shuffle(4), NUMBERS), ad.concat(NUMBERS, NUMBERS | ad.shuffle(4))],
        [ad.mix([NUMBERS, NUMBERS], size=size) for size in (abs, int)],
    ],
    ids=repr,
)
def test_the_same_stage_on_other_ground_is_no_shared_order(sides):
    with pytest.raises(ValueError, match="aligned=False"):
        ad.zip(*sides)


def test_a_skip_after_a_shuffling_dataloader_is_refused():
    from torch.utils.data import DataLoader

    with pytest.raises(ValueError, match="split"):
        ad.stream(DataLoader(range(100), shuffle=True)) | ad.skip(10)
