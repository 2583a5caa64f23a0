"""The errors that a user can mend. Each names its cause and the way out."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class JbenchError(ValueError):
    """Bad input."""

    exit_code = 2


class InvalidExperiment(JbenchError):
    """An experiment that cannot give a verdict."""

    exit_code = 3


def unknown(kind: str, name: str, known: Iterable[object]) -> JbenchError:
    """The error for a name that does not exist, with the nearest that do."""
    names = {str(each).casefold(): str(each) for each in known}
    if not names:
        return JbenchError(f"Unknown {kind} {name!r}: there are none.")
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=8, cutoff=0)
    return JbenchError(f"Unknown {kind} {name!r}. The nearest: {', '.join(names[each] for each in nearest)}.")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """`options[name]`, or an error that lists the nearest names."""
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]
