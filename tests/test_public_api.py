"""A snapshot of the public names and signatures. `python tests/test_public_api.py` writes it anew."""

import argparse
import dataclasses
import inspect
import json
import runpy
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import asyncdata as ad
from asyncdata import formats, testing
from asyncdata.cli import _parser

SNAPSHOT = Path(__file__).with_name("public_api.json")
PROTOCOLS = ["iter", "aiter", "anext", "len", "or", "enter", "exit", "aenter", "aexit"]
GIVEN = (ad.Input, ad.Pipeline, ad.Stage, ad.Stats)
"""Users get these from the library, so their constructors are private."""
ADAPTERS = {"lightning": "LightningLoader", "transformers": "Trainer"}


def is_ours(thing):
    return thing.__module__.split(".")[0] == "asyncdata"


def signature(function):
    """Annotations are left out, apart from the names that `**options` takes."""
    found = {"positional": [], "keyword": []}
    for each in inspect.signature(function).parameters.values():
        text = each.name if each.default is each.empty else f"{each.name}={each.default!r}"
        if each.kind is each.VAR_POSITIONAL:
            found["positional"].append("*")
        elif each.kind is each.VAR_KEYWORD:
            options = typing.get_args(each.annotation)
            found["keyword"] += [f"{name}=..." for name in options[0].__annotations__] if options else ["**"]
        elif each.name != "self":
            found["keyword" if each.kind is each.KEYWORD_ONLY else "positional"].append(text)
    return found


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name, signature(thing) | {"is": ["async" if inspect.iscoroutinefunction(thing) else "function"]}
        return
    bases = [
        base.__name__ for base in thing.__mro__[1:-1] if base.__module__ == "builtins" or base is ad.Error
    ]
    built = inspect.isfunction(thing.__init__) and is_ours(thing.__init__) and thing not in GIVEN
    yield name, (signature(thing.__init__) if built else {}) | {"is": ["class", *bases]}
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    attributes = {*(each.name for each in fields), *getattr(thing, "_fields", ())}
    members = {member for base in thing.__mro__ if is_ours(base) for member in vars(base)}
    if issubclass(thing, formats.Format):  # Its methods are the reader's business.
        members = set()
    for member in sorted(attributes | members):
        if member.startswith("_") and member.strip("_") not in PROTOCOLS:
            continue
        if member not in attributes and inspect.isroutine(value := getattr(thing, member)):
            yield from describe(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}", {"is": ["attribute"]}


def adapter(module, name):
    """It is built on an empty class, so that its trainer need not be installed."""
    trainer = SimpleNamespace(Callback=type("Callback", (), {}), Trainer=type("Trainer", (), {}))
    with mock.patch("asyncdata.errors.require", return_value=trainer):
        path = Path(ad.__file__).with_name("integrations") / f"{module}.py"
        return runpy.run_path(str(path), run_name=f"asyncdata.{module}_alone")[name]


def commands():
    [choices] = [each.choices for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)]
    for name, parser in choices.items():
        found = {"positional": [], "keyword": []}
        for each in parser._actions:
            if not isinstance(each, argparse._HelpAction):
                default = "" if each.required else f"={each.default!r}"
                for flag in each.option_strings or [each.dest]:
                    found["keyword" if each.option_strings else "positional"].append(flag + default)
        yield f"$ asyncdata {name}", found


def public_api():
    things = {
        f"{each.__name__}.{name}": getattr(each, name) for each in (ad, testing) for name in each.__all__
    }
    for name in ("Bz2", "Gzipped", "Lz4", "Xz", "Zstd"):
        things[f"asyncdata.formats.{name}"] = getattr(formats, name)
    for module, name in ADAPTERS.items():
        things[f"asyncdata.integrations.{module}.{name}"] = adapter(module, name)
    return dict([*(pair for name, thing in things.items() for pair in describe(name, thing)), *commands()])


def test_the_public_api_is_its_snapshot():
    assert public_api() == json.loads(SNAPSHOT.read_text())


def test_the_options_of_map_keep_their_defaults():
    """A repr shows only what differs from the default."""
    defaults = {"concurrency": 1, "ordered": True, "on_error": "raise", "retries": 0, "executor": "thread"}
    defaults |= {"seed_globals": False, **dict.fromkeys(["timeout", "rate", "field", "into"])}
    assert repr(ad.map(abs, **defaults)) == repr(ad.map(abs)) != repr(ad.map(abs, retries=1))


if __name__ == "__main__":
    api = public_api()
    lines = [f"{json.dumps(name)}: {json.dumps(api[name])}" for name in sorted(api)]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
