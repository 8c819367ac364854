"""States over tar, Parquet and Arrow files load into the format that a refusal advises, and lose nothing."""

import json

import pytest
from binary_cases import SAVED, pipeline, write

import asyncdata as ad

RECORDED = json.loads(SAVED.read_text())


@pytest.mark.filterwarnings("ignore:asyncdata.*modif")
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("scattered.tar", ad.Tar(strict=False)),
        ("bare.tar", ad.Tar(strict=False)),
        ("padded.tar", ad.Tar(max_padding_bytes=20_480)),
        ("rows.parquet", None),
        ("rows.parquet", ad.Parquet(max_decoded_bytes=1 << 30)),
        ("rows.arrow", None),
    ],
)
def test_the_rest_comes_once(tmp_path, name, format):
    write(tmp_path)
    with ad.Loader(pipeline(tmp_path / name, format)) as loader:
        for done, state in enumerate(RECORDED[name]["states"], 1):
            loader.load_state_dict(state)
            assert list(loader) == RECORDED[name]["items"][done:]
