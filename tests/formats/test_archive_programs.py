"""Archives as the programs on this system write them. A program that is not installed is skipped."""

import os
import shutil
import subprocess

import pytest
from format_harness import URL, clean, read, read_every_way

from asyncdata import Tar, Zip

LONG = "folder" * 10 + "/" + "é猫" * 12
KEYS = ["0", "v1.2/a b+%#[1]", f"{LONG}/key"]
SAMPLES = {
    f"{key}.{extension}": f"{key}{extension}".encode() for key in KEYS for extension in ("cls", "x.jpg")
}
OTHERS = {"README": b"x", ".hidden": b"y", "__meta__/a.json": b"{}"}
MACOS = {"._0.cls": b"x", "v1.2/.DS_Store": b"x"}
WRITERS = [
    *(f"tar --format={dialect} -cf -" for dialect in ("gnu", "oldgnu", "posix", "ustar")),
    "tar --label=volume.1 -b 128 -cf -",
    "tar --format=posix --pax-option=comment=hello -cf -",
    "bsdtar -cf -",
    *(f"bsdtar --format={dialect} -cf -" for dialect in ("pax", "gnutar", "ustar", "zip")),
    "zip -q -",
    "zip -q -0 -fz ../out.zip",
]


def pack(folder, command, names):
    words = command.split()
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not installed")
    flat = [] if words[0] == "zip" else ["--no-recursion"]
    options = {"cwd": folder, "env": {**os.environ, "LC_ALL": "C.UTF-8"}, "capture_output": True}
    done = subprocess.run([*words, *flat, *names], check=True, **options)
    return done.stdout or (folder / words[-1]).read_bytes()


@pytest.fixture
def folder(tmp_path):
    for name, data in {**SAMPLES, **OTHERS, **MACOS}.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "data"


@pytest.mark.parametrize("command", WRITERS)
def test_samples_and_blobs(folder, command):
    data = pack(folder, command, sorted(f"./{path.relative_to(folder)}" for path in folder.rglob("*")))
    kind = Zip if "zip" in command else Tar
    samples = clean(read_every_way(kind(), data))
    found = {f"{each['__key__']}.{name}": each[name] for each in samples for name in ("cls", "x.jpg")}
    assert {name.removeprefix("./"): value for name, value in found.items()} == SAMPLES
    assert [len(sample) for sample in samples] == [4] * len(KEYS)
    blobs = clean(read_every_way(kind(group=False), data))
    assert {blob.url[len(URL) + 1 :].removeprefix("./"): blob.data for blob in blobs} == {**SAMPLES, **OTHERS}


@pytest.mark.parametrize(
    "command", ["tar -cf -", "tar --format=posix -cf -", "bsdtar -cf -", "zip -q -y ../out.zip"]
)
@pytest.mark.parametrize("group", [True, False])
def test_links_give_their_files_but_a_symbolic_one_in_a_zip_is_named(folder, command, group):
    (folder / "1.cls").symlink_to(f"{LONG}/key.cls")
    (folder / "2.cls").hardlink_to(folder / "0.cls")
    kind = Zip if "zip" in command else Tar
    outcome = read(kind(group=group), pack(folder, command, ["0.cls", "1.cls", "2.cls", f"{LONG}/key.cls"]))
    expected = [b"0cls", SAMPLES[f"{LONG}/key.cls"]] * 2
    if kind is Zip:
        assert "'1.cls' is a symbolic link" in outcome.spoilt.pop()[1]
        del expected[1]
    assert [item["cls"] if group else item.data for item in clean(outcome)] == expected


def test_the_advice_for_links_works(folder):
    (folder / "1.cls").symlink_to("0.cls")
    (folder / "2.cls").hardlink_to(folder / "0.cls")
    data = pack(folder, "tar --dereference --hard-dereference -cf -", ["0.cls", "1.cls", "2.cls"])
    assert [sample["cls"] for sample in clean(read(Tar(), data))] == [b"0cls"] * 3


def test_an_encrypted_zip_member_is_named(folder):
    outcome = read(Zip(), pack(folder, "zip -q -P dummy -", ["0.cls"]))
    assert "'0.cls' is encrypted" in outcome.spoilt[0][1]
