"""How an operator appears in reprs, errors and `walk`: as the code that builds it, without secrets.

That follows from its fields. An operator whose function takes other arguments registers its own rule.
"""

from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from functools import singledispatch
from typing import Any

from asyncdata.errors import brief


@singledispatch
def title(operator: Any) -> str:
    """The name that the user called it by."""
    return str(operator.name)


def field_values(operator: Any) -> dict[str, Any]:
    values = {_public(each): getattr(operator, each.name) for each in fields(operator) if each.repr}
    if values.get("storage_options"):
        values["storage_options"] = dict.fromkeys(values["storage_options"], "...")
    return values


@singledispatch
def arguments(operator: Any) -> dict[str, Any]:
    return field_values(operator)


@singledispatch
def code(operator: Any, inputs: Sequence[str]) -> str:
    """The code that builds it, after the code of its inputs. Defaults are left out."""
    defaults = {_public(each): each.default for each in fields(operator)}
    shown: list[str] = []
    for name, value in arguments(operator).items():
        if (default := defaults.get(name, ...)) is MISSING:
            shown.append(brief(value))
        elif type(value) is not type(default) or value != default:
            shown.append(f"{name}={brief(value)}")
    return " | ".join([*inputs, f"{title(operator)}({', '.join(shown)})"])


def _public(each: Field[Any]) -> str:
    """A field whose name is taken by a method ends in an underscore."""
    return each.name.removesuffix("_")
