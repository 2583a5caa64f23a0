"""Whether two arms' finished runs differ in more than the idea: in their task, their length or the settings tried."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jbench.errors import Serious, Voiding, listed
from jbench.execution.finished import TRIED, FinishedRun

BySeed = dict[str, list[FinishedRun]]
_PLACEHOLDERS = (0, -1, 999, -999, 9999, -9999, 1e6, -1e6, 1e9, -1e9, 1e10, -1e10)


def differences(
    baseline: BySeed, idea: BySeed, picks: Sequence[FinishedRun], paired: bool, kind_of: Callable[[str], str]
) -> Iterator[str]:
    """`picks` are the runs that the idea's seeds chose. `kind_of` tells a "task" or a "length" by its name."""
    first, second = ([run for runs in arm.values() for run in runs] for arm in (baseline, idea))
    arms, lengths, others = (first[0].arm, second[0].arm), [], {}
    groups = [(baseline[seed], idea[seed]) for seed in baseline] if paired else [(first, second)]
    for name in dict.fromkeys(name for run in first for name in run.setting):
        theirs, own = _values(first, name), _values(second, name)
        if not (theirs and own):
            continue
        pairs = [(_values(one, name), _values(other, name)) for one, other in groups]
        pairs = [(one, other) for one, other in pairs if one and other and one != other]
        both = f"{name} ({_shown(theirs)} for {arms[0]}, {_shown(own)} for {arms[1]})"
        if kind_of(name) == "task" and (pairs or (not paired and len(own) > 1)):
            yield Voiding(f"The runs are of different tasks: {both}. Keep the tasks that both have, and pass --by.")
        elif kind_of(name) == "length" and all(isinstance(value, float) for value in theirs | own):
            lengths.append(name)
        elif fewer := [(one, other) for one, other in pairs if one < other or other < one]:
            lacking, having = arms if fewer[0][0] < fewer[0][1] else arms[::-1]
            # Where the baseline has one value only, the setting may be the idea's own, switched off.
            untried = _values(picks, name) - theirs
            weight = Voiding if untried and len(theirs) > 1 else Serious
            yield weight(
                f"{lacking} lacks finished runs at the setting {name} = {_shown(fewer[0][0] ^ fewer[0][1])}, which "
                f"{having} has. If the export was cut short, export all runs. Otherwise add or remove such runs."
            )
        elif theirs & own and len(theirs) > 1 and (beyond := _values(picks, name) - theirs):
            yield Serious(f"{arms[1]} chose {name} = {_shown(beyond)}, which {arms[0]} never tried. Add such runs.")
        elif theirs != own and kind_of(name) == "length":
            yield Serious(f"The arms may not have trained equally long: they differ in {both}.")
        elif theirs != own:
            others[name] = both
    same_batches = not any("batch" in name and not re.search("val|test", name) for name in others)
    yield from _of_lengths(baseline, idea, lengths, arms, same_batches)
    if others:
        yield f"The arms also differ in {listed(others.values(), most=5)}. The verdict is on all of that together."


def placeholders(runs: Sequence[FinishedRun], field: str, lower_is_better: bool) -> Iterator[str]:
    """A round number far from all other scores is what a script writes for a run that has none."""
    scores = np.array([np.nan if run.unfinished else getattr(run, field) for run in runs])
    real = np.unique(scores[np.isfinite(scores) & ~np.isin(scores, _PLACEHOLDERS)])
    for value in np.intersect1d(scores, _PLACEHOLDERS) if len(real) > 3 else ():
        nearest, quartile = np.quantile(np.abs(real - value), [0, 0.25])
        if nearest > 10 * (quartile - nearest) and not real[0] < value < real[-1]:
            weight = Voiding if (value < real[0]) == lower_is_better else Serious
            places = listed((run.place for run, score in zip(runs, scores, strict=True) if score == value), most=4)
            yield weight(
                f"The {field} score {value:g} is far from all others, like the placeholder of a crashed run: {places}. "
                "If it is one, empty those cells and pass --diverged worst."
            )


def _values(runs: Sequence[FinishedRun], name: str) -> set[Any]:
    return {run.setting[name] for run in runs if name in run.setting and run.unfinished in TRIED}


def _shown(values: set[Any]) -> str:
    ordered = sorted(values, key=lambda value: (isinstance(value, str), value))
    return listed((f"{value:g}" if isinstance(value, float) else repr(value) for value in ordered), most=3)


def _of_lengths(
    baseline: BySeed, idea: BySeed, names: Sequence[str], arms: tuple[str, str], same_batches: bool
) -> Iterator[str]:
    """One warning at most, since steps, epochs and tokens tell of the same thing."""
    for name in names:
        # A seed's budget is its longest run, since a search may stop the poor ones early.
        theirs, own = (
            [max(values) for runs in arm.values() if (values := _values(runs, name))] for arm in (baseline, idea)
        )
        first, second = np.mean(theirs), np.mean(own)
        # Lengths that vary come from early stopping, where the arms may have had one budget.
        fixed = len(set(theirs)) == len(set(own)) == 1
        if abs(second - first) > (0.02 if fixed else 0.1) * max(first, second):
            weight = Voiding if fixed and same_batches and second > first else Serious
            yield weight(
                f"The arms did not train equally long: {name} is {second:g} for {arms[1]} and {first:g} for {arms[0]}"
                f"{'' if fixed else ', on average'}. Compare runs of one length."
            )
            return
