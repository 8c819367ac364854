"""The chaos runs' generator uses each public name and option, or this file says why it does not."""

import inspect
from functools import partial

import chaos_model
import chaos_steps
import pytest

import asyncdata as ad
from asyncdata.stages.map import CallOptions

LEFT_OUT = {
    "It is no source, stage or option of one": """
        Blob Context Error File FormatError Input Pipeline Stage StateError Stats StorageError WorkerError
        as_dataset progress write""",
    "The runs pass it themselves, around the generated pipeline": """
        Loader merge_states prune_journal Transfer *.storage_options *.transfer""",
    "It is applied as a module is imported, or passed and not called": "stage pad_collate varlen_collate",
    "The corpus has the format, which is chosen by its extension": """
        Arrow Csv Json Jsonl Lines Npy TFRecord Tar Zip""",
    "A resume loses what it had taken, so no model tells its batches. The soak has it": "stream.live",
    "Damaged files and failed downloads are left to their own tests": """
        read.on_error dataset.on_error fetch.on_error tokenize.on_error Skip.errors Skip.callback""",
    "It is a limit, which files of a few KB do not reach": """
        *.max_record_bytes *.max_header_bytes *.max_group_bytes *.max_footer_bytes *.max_decoded_bytes
        Image.max_pixels Audio.max_seconds""",
    "It changes what one sample holds, and no order or state": """
        Image.mode Image.exif Image.background Image.scale Image.ratio Audio.mono Tokens.raw dataset.format
        Parser.html
        fetch.field fetch.into tokenize.field tokenize.into tokenize.special_tokens""",
    "It says where indexes are kept, or whom to trust": "Records.index fetch.trust",
    "It is the option of `map`, with the same code behind it": """
        bucket.resource group.resource mix.resource split.resource tokenize.concurrency fetch.ordered""",
    "It would make a job fail or crawl on a busy machine": "map.timeout map.rate",
    "It needs fresh interpreters, which would take most of a case's time": "map.executor map.seed_globals",
}
"""By reason, names and their options. `*` stands for any name."""
EXCUSED = {name for names in LEFT_OUT.values() for name in names.split()}
_JOBS = 400

pytestmark = pytest.mark.filterwarnings("ignore:asyncdata")


def options_of(name):
    parameters = inspect.signature(getattr(ad, name)).parameters.values()
    options = [each.name for each in parameters if each.default is not each.empty]
    return [*options, *CallOptions.__annotations__, "field", "into", "resource"] if name == "map" else options


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """The names that are called for some jobs, and the options that get another value than their default."""
    found, drafted = set(), set()

    def spy(name, real, *arguments, **options):
        bound = (signature := signatures[name]).bind(*arguments, **options)
        given = bound.arguments | options
        defaults = {key: each.default for key, each in signature.parameters.items()}
        drafted.update([name], (f"{name}.{key}" for key in given if given[key] is not defaults.get(key, spy)))
        return real(*arguments, **options)

    def draft(*arguments, real=chaos_model.draft):
        drafted.clear()  # Only the last draft becomes a job.
        return real(*arguments)

    signatures = {name: inspect.signature(getattr(ad, name)) for name in set(ad.__all__) - EXCUSED}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("unused")))
        patch.setattr(chaos_model, "draft", draft)
        for name in signatures:
            patch.setattr(ad, name, partial(spy, name, getattr(ad, name)))
        for seed in range(_JOBS):
            chaos_steps.draw_any_job(seed, f"{folder}/", {})
            found |= drafted
    return found


def test_each_public_name_and_option_is_in_some_job(used):
    names = set(ad.__all__) - EXCUSED
    options = {f"{name}.{each}" for name in names for each in options_of(name) if f"*.{each}" not in EXCUSED}
    assert not sorted((names | options) - EXCUSED - used), "Add these to the generator, or to LEFT_OUT."


def test_no_exception_is_stale(used):
    names = set(ad.__all__) - EXCUSED
    options = {f"{owner}.{each}" for name in names for each in options_of(name) for owner in (name, "*")}
    assert not EXCUSED - set(ad.__all__) - options
    assert not EXCUSED & used
