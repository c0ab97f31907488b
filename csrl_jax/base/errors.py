"""The error raised for bad input, and the checks that raise it."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np


class InputError(ValueError):
    """A mistake in what the user gave. The message names the cause; commands print it alone."""


class SweepWarning(UserWarning):
    """Something about a run that the user should know, but that did not stop it."""


def check_choice(what: str, name: object, valid: Iterable[str]) -> None:
    """Refuse a `name` that is not among `valid`, suggesting the closest one."""
    valid = list(valid)
    if name in valid:
        return
    close = difflib.get_close_matches(str(name), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(valid)}.")


def check_count(what: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least` that fits in 32 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**31:
        raise InputError(f"{what} must be a whole number from {least} to 2**31 - 1, not {value!r}.")


def check_number(what: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuse anything but a real number in `[low, high]`."""
    array = np.asarray(value)
    if array.shape or array.dtype.kind not in "iuf" or not low <= value <= high:
        raise InputError(f"{what} must be a number from {low:g} to {high:g}, not {value!r}.")


def check_positive(what: str, value: Any) -> None:
    """Refuse anything but a finite number above zero."""
    check_number(what, value)
    if not 0 < value < math.inf:
        raise InputError(f"{what} must be above 0 and finite, not {value!r}.")


def check_range(what: str, value: Any) -> None:
    """Refuse anything but a finite pair `(low, high)` with `low < high`."""
    pair = isinstance(value, tuple | list) and len(value) == 2
    if not (
        pair and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in value) and value[0] < value[1]
    ):
        raise InputError(f"{what} must be two finite numbers (low, high) with low < high, not {value!r}.")
