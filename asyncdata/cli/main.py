"""Arguments, errors and exit statuses."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from asyncdata.cli import commands
from asyncdata.cli.output import Output
from asyncdata.errors import Error, printable, redact

_STATUSES = (
    "Exit status: 0 if all is well, 1 if `check` finds damage, 2 for any other error, 130 after Ctrl-C."
)


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        status: int = given.command(given, Output(given.json))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        kind = "" if isinstance(error, Error | OSError) else f"{type(error).__name__}: "
        text = redact(" ".join([f"{kind}{error}", *getattr(error, "__notes__", ())]))
        print(json.dumps({"error": text}) if given.json else f"asyncdata: {printable(text)}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asyncdata", description="Look at training data.", epilog=_STATUSES)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Any, text: str, urls: str | None = "a path, URL, folder, glob or brace range") -> Any:
        one = choices.add_parser(command.__name__, help=text, description=text, epilog=_STATUSES)
        one.set_defaults(command=command)
        one.add_argument("--json", action="store_true", help="print a line of JSON for each result")
        if urls:
            one.add_argument("urls", nargs="+", metavar="URL", help=urls)
            one.add_argument(
                "--options", type=_options, metavar="JSON", help='storage options, such as {"anon": true}'
            )
        if urls and command is not commands.ls:
            one.add_argument("--format", help="a name such as jsonl, where the extension does not tell")
        return one

    add(commands.ls, "list the files")
    add(commands.peek, "show the first records").add_argument("-n", "--count", type=int, default=3)
    add(commands.check, "read every record, and list the damage")
    bench = add(commands.bench, "measure a pipeline, stage by stage", "files to read, or module:pipeline")
    bench.add_argument("--seconds", type=float, default=10, help="stop after so long (default: 10)")
    bench.add_argument("--workers", type=int, default=0)
    add(commands.state, "explain a saved state", None).add_argument(
        "file", help="a JSON file of state_dict()"
    )
    return parser


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")  # Not quoted, as it may hold a secret.
    return options
