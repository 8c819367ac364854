"""The type variables for the input and the result of a user's function.

A stage is made before its input is known, so nothing tells a checker the type of a lambda's argument. The
bound lets pyright accept any use of that argument, and the default keeps mypy from inferring `Never`.
"""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # `typing` has defaults from Python 3.13.
    import typing_extensions

    In = typing_extensions.TypeVar("In", bound=Any, default=Any)
    Out = typing_extensions.TypeVar("Out", default=Any)
else:
    In, Out = TypeVar("In"), TypeVar("Out")
