"""Checks of the values that users pass, which raise an error that names the setting.

None, which leaves a setting to its default, passes each of them.
"""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from os import PathLike
from typing import Any

from treadle.errors import TreadleError


def check_whole(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    _check_range(name, value, Integral, "a whole number", low, high)


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    _check_range(name, value, Real, "a number", low, high)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value is not None and value not in list(choices):
        raise TreadleError(f"{name} is {value!r:.60}; use one of {', '.join(choices)}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | None):
        raise TreadleError(f"{name} is {value!r:.60}; use True or False")


def check_path(name: str, value: Any) -> None:
    if not isinstance(value, str | PathLike | None):
        raise TreadleError(f"{name} is {value!r:.60}; use a string or a Path")


def check_text(name: str, value: Any, longest: int) -> None:
    if not isinstance(value, str | None):
        raise TreadleError(f"{name} is {value!r:.60}; use a string")
    if value and len(value) > longest:
        raise TreadleError(f"{name} has {len(value)} characters; use at most {longest}")


def plain(value: Any) -> Any:
    """Any number as Python's own. NumPy's overflow or wrap round, and JSON takes none of them."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def as_strings(name: str, value: Any, longest: int) -> tuple[str, ...]:
    """One string or several, with at most `longest` characters in all."""
    if value is None:
        return ()
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise TreadleError(f"{name} is {value!r:.60}; use a string or a list of strings")
    check_text(name, "".join(strings), longest)
    return tuple(strings)


def _check_range(name: str, value: Any, kind: type, noun: str, low: float, high: float) -> None:
    value = plain(value)
    is_kind = isinstance(value, kind) and not isinstance(value, bool)
    if value is None or (is_kind and low <= value <= high and abs(value) != math.inf):
        return
    if low > -math.inf or high < math.inf:
        noun += f" from {low} to {high}" if high < math.inf else f" from {low} up"
    raise TreadleError(f"{name} is {value!r:.60}; use {noun}")
