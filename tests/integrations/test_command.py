"""The `asyncdata` command, and the progress bar."""

import io
import json
import subprocess
import sys

import pytest
from resuming import walk
from samples import jsonl_of, tar_of

import asyncdata as ad


@pytest.fixture
def run(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl_of({"n": n, "text": "\x1b[2J"} for n in range(300)))
    (tmp_path / "b\x1b[2J.tar").write_bytes(tar_of({"0.jpg": b"\xff"}))

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "asyncdata", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        assert "\x1b" not in done.stdout + done.stderr
        return done.returncode, done.stdout.splitlines(), done.stderr

    return run


def test_ls_and_peek(run):
    status, lines, _ = run("ls", ".")
    assert (status, len(lines), lines[1].split()[0]) == (0, 2, "10,240")
    assert [json.loads(line)["n"] for line in run("peek", "a.jsonl", "-n2", "--json")[1]] == [0, 1]
    assert "'jpg': <1 bytes>" in run("peek", "*.tar")[1][0]


def test_check_lists_every_damaged_place(run, tmp_path):
    assert run("check", ".") == (0, ["301 sound records, 0 damaged places"], "")
    (tmp_path / "c.jsonl").write_bytes(b"{\n" * 150)
    (tmp_path / "d.tar").write_bytes(tar_of({"0.jpg": bytes(9000)})[:4000])
    status, lines, errors = run("check", ".", "--json")
    assert (status, json.loads(lines[-1]), errors) == (1, {"records": 301, "damaged": 151}, "")
    assert sum("d.tar" in line for line in lines) == 1


def test_bench_takes_files_or_a_pipeline(run, tmp_path):
    assert json.loads(run("bench", "a.jsonl", "--json")[1][0])["stages"][0]["items"] == 300
    (tmp_path / "mine.py").write_text("import asyncdata as ad\nendless = ad.items([1]) | ad.repeat()")
    status, lines, _ = run("bench", "mine:endless", "--seconds=0.1")
    assert (status, lines[2].split()[0]) == (0, "repeat()")


def test_state_explains_a_state(run, tmp_path):
    state = walk(ad.Loader(ad.read(tmp_path) | ad.shuffle(5) | ad.batch(9), lanes=2), 3)[1][-1]
    (tmp_path / "state.json").write_text(json.dumps(state))
    facts = json.loads(run("state", "state.json", "--json")[1][0])
    assert (facts["step"], facts["batches by lane"]) == (3, {"0": 3, "1": "ended"})
    assert facts["pipeline"].endswith("| shuffle(buffer=5) | batch()")
    state = walk(ad.Loader(ad.items(range(40)) | ad.batch(5), global_batch=10), 2)[1][-1]
    (tmp_path / "state.json").write_text(json.dumps(state))
    facts = json.loads(run("state", "state.json", "--json")[1][0])
    assert (facts["global step"], facts["samples by lane"]) == (1, {"0": 10})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ls *.zip", "No file matches"),
        ("peek . --format=xml", "Unknown format"),
        ("bench absent:pipeline", "Cannot find absent:pipeline"),
        ("state a.jsonl", "is not JSON"),
        ("bench json:loads", "TypeError: loads() missing"),
        ("state absent", "No such file"),
        ("ls . --options=secret", "must be a JSON object"),
    ],
)
@pytest.mark.quick_cases(3)
def test_a_mistake_gets_a_message_and_status_2(run, arguments, message):
    status, lines, errors = run(*arguments.split())
    assert (status, lines) == (2, [])
    assert message in errors


def bars(pipeline, done, **options):
    loader = ad.Loader(pipeline, **options)
    loader.load_state_dict(walk(ad.Loader(pipeline, **options), done)[1][-1])
    rest = list(ad.progress(loader, file=(file := io.StringIO()), bar_format="{n}/{total} {unit}"))
    shown = file.getvalue().strip().split("\r")
    return shown[0], shown[-1].strip(), len(rest)


def test_a_bar_starts_where_the_state_is(tmp_path):
    assert bars(ad.items(range(10)), 6, lanes=2) == ("7/10 batch", "10/10 batch", 4)
    assert bars(ad.items(range(10)), 2, steps_per_epoch=5) == ("3/5 batch", "5/5 batch", 3)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("123456789\n" * 10)
    assert bars(ad.read(tmp_path) | ad.prefetch(1) | ad.batch(2), 6) == ("140/200 B", "200/200 B", 4)
