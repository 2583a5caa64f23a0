"""An experiment as the flags of `jbench run`: read from them, and written as them for a report to store."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError
from jbench.execution.plans import Plan
from jbench.execution.resources import Resources
from jbench.plugins import loading
from jbench.plugins.experiments import Experiment
from jbench.spec.axes import Choices, Range, log_range, plain, static

# A flag's value by its name, as JSON. `idea` and `track` are lists where there are several.
Flags = dict[str, Any]


def parse(flags: Mapping[str, Any], resources: Resources | None = None) -> Experiment:
    """The experiment that these flags ask for. Without `resources`, it takes those that the flags record."""
    flags = dict(flags)
    plan, time_limit = Plan(flags.pop("plan", "auto"), flags.pop("chunk", None)), flags.pop("time_limit", None)
    return Experiment(
        ideas=several(flags.pop("idea", None)),
        tracks=several(flags.pop("track", None)),
        set=_assigned(flags.pop("set", None) or []),
        over=_conditions(flags.pop("over", None) or []),
        resources=resources or Resources(plan=plan, time_limit=time_limit),
        **flags,
    )


def flags_of(experiment: Experiment) -> Flags | None:
    """The flags that ask for this experiment, or None if it holds an object that has no name."""
    if not all(
        isinstance(each, str | Path) for each in (*experiment.ideas, *experiment.tracks, experiment.baseline or "")
    ):
        return None
    over = spelled_out(experiment.over)
    resources = experiment.resources
    flags: Flags = {"idea": _one_or_list(experiment.ideas), "track": _one_or_list(experiment.tracks)}
    flags |= {each.name: plain(getattr(experiment, each.name)) for each in fields(experiment)[2:-1]}
    flags |= {"chunk": resources.plan.chunk, "plan": resources.plan.kind, "time_limit": resources.time_limit}
    flags["set"] = [f"{name}={_spelled(value)}" for name, value in experiment.set.items()]
    flags["over"] = [f"{name}={_spelled(listed)}" for name, listed in over.items()]
    return flags if _conditions(flags["over"]) == over else None


def command(flags: Flags) -> str:
    """The shell command with these flags."""
    words = ["jbench", "run", *(f"./{idea}" if idea.startswith("-") else idea for idea in several(flags["idea"]))]
    defaults = flags_of(Experiment()) or {}
    changed = {name: value for name, value in flags.items() if value != defaults[name] and name != "idea"}
    reading = changed.pop("reading", {})
    return shlex.join([*words, *as_words(changed | reading)])


def as_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag)
            elif str(each).startswith("-"):
                words.append(f"{flag}={each}")
            else:
                words += [flag, str(each)]
    return words


def anchored(flags: Flags) -> Flags:
    """The flags with absolute paths, so that they ask the same from any folder."""
    paths = {name: _anchor(flags[name]) for name in ("idea", "track", "baseline")}
    if flags["data"]:
        paths["data"] = _absolute(flags["data"])
    if flags["suite"] and any(map(loading.is_python_file, loading.suite(flags["suite"]))):
        paths["suite"] = _absolute(flags["suite"])
    return flags | paths


def several(given: Any) -> list[Any]:
    """None, one value or a sequence of them, as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1 else [given]


def spelled_out(over: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """Each name's values. Names that move together become one, "a,b", whose values are such as "1:2"."""
    found = {}
    for given, listed in over.items():
        names = [name.strip() for name in (given.split(",") if isinstance(given, str) else several(given))]
        values = list(map(plain, several(listed)))
        found[",".join(names)] = values if len(names) == 1 else [":".join(map(str, several(each))) for each in values]
    return found


def axis(text: str) -> Any:
    """`1,2`, `static(1,2)` or `log_range(1e-3,1)`."""
    call = re.fullmatch(r"(static|log_range)\(\[?(.*?)\]?\)", text)
    if not call and text.startswith("log_range("):
        raise JbenchError(f"{text} lacks its closing bracket. Write it as in log_range(1e-4,1e-1).")
    listed = _values(call[2] if call else text)
    if call and call[1] == "log_range":
        if len(listed) != 2 or not all(isinstance(value, int | float) for value in listed):
            raise JbenchError(f"{text} needs two numbers, as in log_range(1e-4,1e-1).")
        return log_range(*listed)
    return static(listed) if call else listed


def _assigned(texts: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, text in map(loading.assignment, texts):
        owner = key.rpartition(".")[0]
        if owner not in ("", "baseline", "track"):
            raise JbenchError(f"--set takes AXIS, baseline.AXIS or track.OPTION, not {key!r}.")
        value = loading.literal(text) if owner == "track" else axis(text)
        if found.setdefault(key, value) != value:
            raise JbenchError(f"--set gives {key} twice. To try several values, write {key}=V,V.")
    return found


def _conditions(texts: Sequence[str]) -> dict[str, list[Any]]:
    over: dict[str, list[Any]] = {}
    for name, listed in map(loading.assignment, texts):
        if name in over:
            raise JbenchError(f"--over gives {name} twice. List all its values once, as {name}=V,V.")
        over[name] = _values(listed)
    return over


def _values(text: str) -> list[Any]:
    """`1,2` or `relu,gelu` as a list."""
    parsed = loading.literal(f"({text.rstrip(',')},)")
    return list(parsed if isinstance(parsed, tuple) else map(loading.literal, text.split(",")))


def _spelled(value: Any) -> str:
    """A value, an axis or a list, in a form that reads back as it."""
    if isinstance(value, Range):
        return f"log_range({value.low!r},{value.high!r})"
    if isinstance(value, Choices):
        return f"static({_spelled(list(value.values))})"
    listed = value if isinstance(value, list) else [value]
    as_typed = ",".join(map(str, listed))
    return as_typed if as_typed and _values(as_typed) == listed else ",".join(map(repr, listed))


def _one_or_list(names: Sequence[Any]) -> str | list[str] | None:
    return str(names[0]) if len(names) == 1 else list(map(str, names)) or None


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _anchor(name: Any) -> Any:
    if isinstance(name, list):
        return [_anchor(each) for each in name]
    return _absolute(name) if name and loading.is_python_file(loading.split_name(name)[0]) else name
