"""The errors that a user can mend, and the weights of warnings. Each names its cause and the way out."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
# What a terminal acts on: control characters other than the newline, and overrides of the direction of writing.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class JbenchError(ValueError):
    """Bad input. Its message often quotes a user's file, so control characters in it are spelled out.

    Examples:
        >>> import jbench as jb
        >>> try:
        ...     jb.log_range(0, 1)
        ... except jb.JbenchError as error:
        ...     print(error)
        log_range(0, 1) needs 0 < low < high. To try zero, list the values instead.
    """

    exit_code = 2

    def __str__(self) -> str:
        return printable(super().__str__())


class InvalidExperiment(JbenchError):
    """An experiment that cannot give a verdict, such as one with too few seeds. The command line exits with 3.

    Examples:
        >>> import jbench as jb
        >>> try:
        ...     jb.benchmark("optax:sgd", seeds=3)
        ... except jb.InvalidExperiment as error:
        ...     print(error.exit_code)
        3
    """

    exit_code = 3


class ModelWarning(UserWarning):
    """A model that may not train as its author means. An experiment puts it into the report."""


class Serious(str):
    """A warning that undermines a verdict, and so is shown wherever the verdict is."""


class Voiding(Serious):
    """A warning that the verdict cannot be trusted at all. The headline says so, and `--require` fails."""


def printable(text: str) -> str:
    """The text with its control characters spelled out as Python writes them. Newlines stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def unknown(kind: str, name: str, known: Iterable[object]) -> JbenchError:
    """The error for a name that does not exist, with the nearest that do."""
    names = {str(each).casefold(): str(each) for each in known}
    if not names:
        return JbenchError(f"Unknown {kind} {name!r}: there are none.")
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=8, cutoff=0)
    return JbenchError(f"Unknown {kind} {name!r}. The nearest: {', '.join(names[each] for each in nearest)}.")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look up a name that a user typed, with an error that lists the nearest names if there is none.


    Args:
        kind: What the name stands for, as the error should call it.
        name: What the user typed.
        options: The things to choose from, by name.

    Returns:
        `options[name]`.

    Examples:
        >>> import jbench as jb
        >>> jb.choose("size", "smal", {"small": 16, "large": 256})
        Traceback (most recent call last):
        jbench.errors.JbenchError: Unknown size 'smal'. The nearest: small, large.
    """
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]


def listed(items: Iterable[str], most: int = 10, separator: str = ", ") -> str:
    """The first few items for a message, and a count of the others."""
    items = list(items)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
