"""What is asked of one run of a script, and how that run ended. Both cross between processes."""

import json
import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SCORES = ("validation", "test")
CURVES = ("train_curve", "validation_curve", "curve_steps")
MAX_POINTS = 100_000
_EXAMPLE = '{"validation": 0.91, "test": 0.90}'
_LOG_LINES = 12
# A cluster, or a person, ends a job with these. They say nothing about the script.
_FROM_OUTSIDE = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")

# "killed" is SIGKILL, which is also how running out of memory ends. "lost" is no fault of the script's, and nor is
# "refused": jbench could not start it.
Kind = Literal["finished", "crashed", "timed out", "no result", "killed", "lost", "refused"]


@dataclass(frozen=True, kw_only=True)
class Order:
    """One run: a command's `words`, or a pickled `function` with its pickled `arguments`, both in base 64.

    `home` is the name and the file of the function's module. `path` is where its imports are found. Functions
    share a process only if they have the same `digest`, so that no arm sees another's state, nor an older import.
    A command prints its scores under the names `score` and `select_by`, or else as JSON. With `copy`, the fields of a
    `copies.Copy`, it runs in a copy of a revision.
    """

    log: str
    heading: str
    folder: str
    time_limit: float | None = None
    budget: float = 1.0
    words: list[str] | None = None
    digest: str = ""
    function: str = ""
    arguments: str = ""
    home: list[str] | None = None
    path: list[str] = field(default_factory=list)
    score: str | None = None
    select_by: str | None = None
    copy: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(vars(self))


@dataclass(frozen=True)
class Outcome:
    """How a run ended. A finished one has a `result`, whose scores may be NaN, and any other has an `error`.

    `changed` lists the untracked paths that a run in a copy of a revision wrote to. `is_first` says that its
    process had not called the function before, so that its seconds may be mostly compilation. `gave_one_score` says
    that it printed one score, which then stands for both.
    """

    kind: Kind
    result: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    seconds: float = 0.0
    changed: list[str] = field(default_factory=list)
    gave_one_score: bool = False
    is_first: bool = False

    @property
    def scored(self) -> bool:
        return self.kind == "finished" and not self.diverged

    @property
    def diverged(self) -> bool:
        return self.kind == "finished" and any(math.isnan(self.result[name]) for name in SCORES)

    @property
    def scores(self) -> list[float]:
        return [self.result.get(name, math.nan) for name in SCORES]

    def is_like(self, other: "Outcome") -> bool:
        """Whether both ended in the very same way, however long they took."""
        return self.kind == other.kind and json.dumps(self.result) == json.dumps(other.result)

    @property
    def brief_error(self) -> str:
        """The end of the error, which is where a traceback says what happened."""
        return "\n".join(self.error.splitlines()[-5:])

    def to_json(self) -> str:
        return json.dumps(vars(self))


def returned(value: Any) -> Outcome:
    """The outcome of a run that ended by giving this value. One score serves as both."""
    if not isinstance(value, Mapping):
        try:
            return Outcome(
                "finished", dict.fromkeys(SCORES, _number("" if value is None else value)), gave_one_score=True
            )
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return Outcome("no result", error=f"It gave {value!r:.80}, and not a number or a dict such as {_EXAMPLE}.")
    result: dict[str, Any] = {}
    has_one_score = "score" in value and not any(name in value for name in SCORES)
    for role in SCORES:
        name = "score" if has_one_score else role
        if name not in value:
            keys = ", ".join(map(repr, value)) or "none"
            return Outcome("no result", error=f'Its result has no "{name}", as in {_EXAMPLE}. Its keys: {keys:.200}.')
        try:
            result[role] = _number(value[name])
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return Outcome("no result", error=f'Its "{name}" is {value[name]!r:.80}, and not one number.')
    for name in CURVES:
        if value.get(name) is None:
            continue
        try:
            if isinstance(value[name], Mapping) or len(value[name]) > MAX_POINTS:
                raise TypeError
            result[name] = [_number(point) for point in value[name]]
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return Outcome("no result", error=f'Its "{name}" is not a list of at most {MAX_POINTS:,} numbers.')
    return Outcome("finished", result, gave_one_score=has_one_score)


def exited(status: int, log: str) -> Outcome:
    """The outcome of a process that ended with a status other than 0."""
    # A shell between jbench and the script reports a signal as 128 and its number.
    number = -status if status < 0 else status - 128
    name = next((each.name for each in signal.Signals if each == number), None)
    if name is None:
        return Outcome("crashed", error=f"{end_of(log)}\nIt exited with the status {status}.".strip())
    kind: Kind = "killed" if name == "SIGKILL" else "lost" if name in _FROM_OUTSIDE else "crashed"
    return Outcome(kind, error=f"{end_of(log)}\nIt was ended by {name}.".strip())


def end_of(log: str) -> str:
    """The last lines that a run wrote."""
    try:
        with Path(log).open("rb") as file:
            file.readline()  # The heading.
            file.seek(max(file.tell(), Path(log).stat().st_size - 4000))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    return "\n".join(line[:300] for line in lines[-_LOG_LINES:])


def _number(value: Any) -> float:
    """JSON's null and an infinity are both NaN: a run that diverged."""
    if isinstance(value, str | bytes | bool):
        raise TypeError
    number = math.nan if value is None else float(value.item() if hasattr(value, "item") else value)
    return number if math.isfinite(number) else math.nan
