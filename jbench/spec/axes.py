"""The axes of a search space, and the settings that are points in it."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from jbench.errors import JbenchError
from jbench.ranges import RATE_NAMES as RATE_NAMES
from jbench.ranges import Range as Range
from jbench.ranges import log_range as log_range

Setting = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]
    traced: bool


Axis = Range | Choices


def static(values: Iterable[Any]) -> Choices:
    """Choices that reach the builder as plain Python values, at the cost of one compilation each.

    Args:
        values: The choices. Only floats need this: ints, strings and other objects are static already.

    Returns:
        An axis, for `arm`.

    Examples:
        >>> import jbench as jb
        >>> jb.static([0.1, 0.5]).traced
        False
    """
    return Choices(as_choices(values).values, traced=False)


def as_axes(space: Mapping[str, Any]) -> dict[str, Axis]:
    return {name: axis if isinstance(axis, Range | Choices) else as_choices(axis) for name, axis in space.items()}


def as_choices(values: Any) -> Choices:
    """A list as an axis, or a lone value as a list of one. Ints among floats count as floats."""
    several = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    listed = tuple(plain(value) for value in (values if several else [values]))
    if not listed:
        raise JbenchError("An axis is empty. List at least one value.")
    if any(isinstance(value, float) and math.isnan(value) for value in listed):
        raise JbenchError("An axis lists NaN. List numbers only.")
    traced = all(map(is_number, listed)) and not all(isinstance(value, Integral) for value in listed)
    return Choices(tuple(map(float, listed)) if traced else listed, traced)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """Python's own hashable form of a value, so that equal settings share a program."""
    if isinstance(value, list):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) or getattr(value, "shape", None) == () else value


def describe(setting: Mapping[str, Any]) -> Setting:
    """A setting as JSON can hold it: functions and other objects go by name."""

    def label(value: Any) -> Any:
        if isinstance(value, tuple):
            return [label(each) for each in value]
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        return getattr(value, "__name__", None) or str(value)

    return {name: label(value) for name, value in setting.items()}


def describe_space(space: Mapping[str, Axis]) -> dict[str, Any]:
    """A search space as JSON: a list for choices, and `low` and `high` for a range."""
    return {
        name: {"low": axis.low, "high": axis.high} if isinstance(axis, Range) else describe({name: axis.values})[name]
        for name, axis in space.items()
    }


def identity(value: Any) -> Any:
    """Tells 1 from True, and a container from itself after a change. What else cannot be hashed stands for itself."""
    if isinstance(value, dict):
        return type(value), identity(list(value.items()))
    if isinstance(value, list | tuple | set):
        return type(value), tuple(map(identity, value))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
