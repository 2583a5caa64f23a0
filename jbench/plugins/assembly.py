"""From an experiment to the entries of its grid: each idea, on each track, at each value of `--over`."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from jbench.errors import JbenchError, Serious
from jbench.execution.compilation import compilation_cache
from jbench.execution.evaluator import Progress
from jbench.execution.resources import evaluator_for
from jbench.experiment.entries import Entry, Task
from jbench.plugins import loading
from jbench.plugins.command_lines import spelled_out
from jbench.plugins.experiments import Experiment, default_baseline
from jbench.spec.arm import Arm
from jbench.spec.axes import is_number
from jbench.spec.idea import AnyTrack, Idea
from jbench.training.optimizers import adam

MAX_ENTRIES = 2_000
MAX_BUDGET = 10_000
Over = Mapping[str, Sequence[Any]]


@contextmanager
def assembled(experiment: Experiment, progress: Progress | None = None) -> Iterator[list[Entry]]:
    """The experiment's entries, with evaluators that are open until the block ends."""
    with ExitStack() as stack:
        if experiment.resources.cache:
            stack.enter_context(compilation_cache())
        ideas, named_tracks, lists = _named(experiment.ideas), experiment.named_tracks(), _lists(experiment.over)
        points = [dict(zip(lists, point, strict=True)) for point in product(*lists.values())]
        if (size := len(ideas) * max(len(named_tracks), 1) * len(points)) > MAX_ENTRIES:
            raise JbenchError(
                f"This grid has {size:,} rows, and the limit is {MAX_ENTRIES:,}. Split it into several runs."
            )
        against = experiment.baseline
        against = loading.load_idea(against).candidate if isinstance(against, str) else against
        tracks: dict[Hashable, AnyTrack] = {}
        tasks: dict[Any, Task] = {}
        entries, cap = [], experiment.resources.cap()
        for idea in ideas:
            for source, at in product(named_tracks or [idea.track], points):
                options = {
                    name.removeprefix("track."): value
                    for name, value in _apart(at).items()
                    if name.startswith("track.")
                }
                key = (experiment.data or source, repr(options))
                if key not in tracks:
                    tracks[key] = _without(experiment.build_track(source, options), options)
                track, kind = tracks[key], type(idea.candidate)
                if (track, kind) not in tasks:
                    tasks[track, kind] = Task(evaluator_for(idea.candidate, track, experiment.resources, progress))
                    tasks[track, kind].at(1).cap = cap
                    stack.callback(tasks[track, kind].close)
                entries.append(
                    _entry(experiment, experiment.apply(idea, track, against), tasks[track, kind], at, source)
                )
        _check_distinct(entries)
        yield entries


def _entry(experiment: Experiment, idea: Idea, task: Task, at: dict[str, Any], source: AnyTrack | str) -> Entry:
    track: Any = idea.track
    default = default_baseline(track, idea.candidate, idea.baseline)
    condition = _apart(at)
    for name, value in condition.items():
        if name != "budget" and not name.startswith("track."):
            idea, default = _at_axis(idea, default, name, value)
    budget = float(condition.get("budget", 1))
    warnings = []
    rebudgeted = budget != 1 or experiment.has_own_budget
    if experiment.is_strong:
        if budget != 1:
            warnings.append("--strong searched the baseline at budget=1. At this one only its rate was tuned again.")
    elif rebudgeted and track.baseline and task.at(1).trains_recipes and not idea.baseline:
        warnings.append(
            "The baseline's settings are those for the track's own budget. At this one only its tuned axes were "
            "searched again: --strong searches the rest."
        )
    if len(experiment.named_tracks()) > 1 and not (idea.candidate.has_recipe or "track" in idea.candidate.given):
        warnings.append(Serious(f"{idea.candidate.name} has no parameter named track, so it trains alike on them all."))
    built_in = isinstance(source, str) and loading.split_name(source)[0] in loading.built_in("tracks")
    file = experiment.data or (source if isinstance(source, str) else None)
    return Entry(
        idea=idea,
        task=task,
        design=experiment.design(task.at(1).protocol or track.protocol, track.seeds),
        default_baseline=default,
        at=at,
        budget=budget,
        baseline_in_words="Adam at a constant learning rate" if (idea.baseline or default).build is adam.build else "",
        custom=bool(experiment.data) or not built_in,
        custom_file=Path(file).name if file else None,
        warnings=warnings,
    )


def _at_axis(idea: Idea, default: Arm, name: str, value: Any) -> tuple[Idea, Arm]:
    """Fix an axis in all arms. One that inherits the baseline's optimizer gets the value from there."""

    def fixed(arm: Arm, parent: Arm | None) -> Arm:
        if name not in arm.space and parent and "optimizer" in arm.inherits and name in parent.space:
            return arm
        try:
            return arm.over(**{name: [value]})
        except JbenchError as error:
            raise JbenchError(
                f"--over takes budget, track.OPTION or an axis that all arms have. For {arm.name}: {error}"
            ) from error

    if idea.baseline is None or ("optimizer" in idea.baseline.inherits and name in default.space):
        default = fixed(default, None)
    baseline = idea.baseline and fixed(idea.baseline, default)
    parent = baseline if baseline and name in baseline.space else default
    return replace(idea, candidate=fixed(idea.candidate, parent), baseline=baseline), default


def _named(ideas: Sequence[Idea | str | Path]) -> list[Idea]:
    """Each idea once, under a name of its own."""
    if not ideas:
        raise JbenchError("Name at least one idea.")
    sources = list(dict.fromkeys(ideas))
    loaded = [each if isinstance(each, Idea) else loading.load_idea(each) for each in sources]
    names = [idea.name or idea.candidate.name for idea in loaded]
    uses = Counter(names)
    for i, source in enumerate(sources):
        if uses[names[i]] > 1:
            if isinstance(source, Idea):
                raise JbenchError(f"Two ideas are called {names[i]!r}. Give each its own: Idea(..., name=...).")
            names[i] = str(source)
    return [replace(idea, name=name) for idea, name in zip(loaded, names, strict=True)]


def _lists(over: Over) -> dict[str, list[Any]]:
    """The values of each name. Numbers are put in rising order, since a trend runs from first to last."""
    if not isinstance(over, Mapping):
        raise JbenchError('over maps a name to its values, such as over={"budget": [1, 2, 4]}.')
    lists = {}
    for name, values in spelled_out(over).items():
        listed = list(dict.fromkeys(values))
        if not listed:
            raise JbenchError(f"over has no value for {name}. List at least one.")
        apart = [_apart({name: value}) for value in listed]
        if not all(is_number(each := point.get("budget", 1)) and 0 < each <= MAX_BUDGET for point in apart):
            raise JbenchError(f"A budget is a multiple of the track's own, above 0 and at most {MAX_BUDGET:,}.")
        if all(is_number(value) for point in apart for value in point.values()):
            listed.sort(key=lambda value: list(_apart({name: value}).values()))
        lists[name] = listed
    uses = Counter(name for names in lists for name in names.split(","))
    if twice := [name for name in uses if uses[name] > 1]:
        raise JbenchError(f"--over gives {twice[0]} twice. Name it once.")
    if math.prod(map(len, lists.values())) > MAX_ENTRIES:
        raise JbenchError(f"--over makes more than {MAX_ENTRIES:,} conditions, which is the limit. List fewer values.")
    return lists


def _apart(at: Mapping[str, Any]) -> dict[str, Any]:
    """A condition with each name by itself: "a,b" at "1:2" is a at 1 and b at 2."""
    apart: dict[str, Any] = {}
    for names, value in at.items():
        values = list(map(loading.literal, str(value).split(":"))) if "," in names else [value]
        if len(values) != len(names.split(",")) or ("," in names and "" in values):
            raise JbenchError(
                f"--over moves {names} together, and {value} is not one value for each. Put a colon between them, "
                "as in track.width,track.depth=64:2,128:4."
            )
        apart |= dict(zip(names.split(","), values, strict=True))
    return apart


def _without(track: AnyTrack, options: Mapping[str, Any]) -> AnyTrack:
    """The track without the options of `--over` in its name: it is the same track at another size."""
    if not options:
        return track
    name, _, written = track.name.rpartition(":")
    for option, value in options.items():
        written = f",{written},".replace(f",{option}={value},", ",").strip(",")
    return replace(track, name=f"{name}:{written}" if written else name)


def _check_distinct(entries: Sequence[Entry]) -> None:
    rows = Counter((entry.idea.name, entry.track.name, repr(entry.at)) for entry in entries)
    for (_, track, _), uses in rows.items():
        if uses > 1:
            raise JbenchError(f"Two of these tracks are called {track!r}. Give each a name of its own.")
