"""Arithmetic on sizes."""

from typing import Any, TypeVar

_Integers = TypeVar("_Integers", bound=Any)  # an int or an array of them


def ceil_div(a: _Integers, b: int) -> _Integers:
    """a / b, rounded up."""
    return -(-a // b)
