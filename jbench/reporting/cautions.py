"""What could make a comparison unfair or fragile, in sentences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jbench.errors import Serious, Voiding
from jbench.experiment.entries import Entry
from jbench.experiment.outcomes import Outcome
from jbench.experiment.strong import SCHEDULE_NAMES
from jbench.reporting import wording
from jbench.reporting.findings import ArmRecord, Details, Result, Row
from jbench.spec.axes import RATE_NAMES

_FAIR = 0.10  # How far the arms' sizes may differ without a word.


def recorded(warnings: Iterable[str]) -> dict[str, Any]:
    """A report's three lists of warnings, each warning once and the weightiest first."""
    in_order = sorted(warnings, key=lambda text: (not isinstance(text, Voiding), not isinstance(text, Serious)))
    kinds = {"warnings": str, "serious_warnings": Serious, "voiding_warnings": Voiding}
    return {
        field: list(dict.fromkeys(str(text) for text in in_order if isinstance(text, kind)))
        for field, kind in kinds.items()
    }


def _with_weight(text: str, result: Result) -> str:
    if text in result.voiding_warnings:
        return Voiding(text)
    return Serious(text) if text in result.serious_warnings else text


def of_outcome(outcome: Outcome, details: Details) -> list[str]:
    evaluator = outcome.entry.evaluator
    found = [*still_true(evaluator.task_facts().warnings, outcome.entry), *outcome.entry.warnings, *_of_tuning(details)]
    for role, studied in outcome.arms.items():
        found += evaluator.arm_facts(studied.arm, studied.picks[0]).warnings
        which = f"{role} arm" if role in ("baseline", "idea", "off") else f"arm {role}"
        found += [type(warning)(f"For the {which}, {warning}.") for warning in studied.tuning.warnings]
        if (diverged := details.arms[role].diverged) and details.tuner:
            seeds = details.arms[role].scores.n
            found.append(
                Serious(f"The {which} diverged on {diverged} of {seeds} seeds, which were given the worst score.")
            )
    # A doubt about the test itself matters most where that found a gain.
    of_test = map(Serious if outcome.comparison.system_worked else str, outcome.comparison.warnings)
    return [*found, *_of_cost(details), *of_test, *outcome.warnings]


def still_true(sentences: Sequence[str], entry: Entry) -> list[str]:
    """A track's words on how its own baseline was searched no longer hold once `--strong` has replaced that."""
    about_baseline = ("--strong searches ", " searches them again.", "baseline's AdamW was searched for")
    return [text for text in sentences if not (entry.searched and any(mark in text for mark in about_baseline))]


def of_grid(rows: Sequence[Row]) -> list[str]:
    def warnings(row: Row) -> list[str]:
        left_out = [Serious(f"It counts neither way. {row.details.invalid}")] if row.details.invalid else []
        return [*left_out, *(_with_weight(text, row.result) for text in row.result.warnings)]

    return _each_once(rows, warnings)


def of_tuning_in(rows: Sequence[Row]) -> list[str]:
    def sentences(row: Row) -> list[str]:
        details = row.details
        baseline = f"The baseline is {wording.baseline(details)}."
        return [baseline, *details.baseline.notes, *unequal_axes(details), *details.idea.notes]

    return _each_once(rows, sentences)


def of_data_in(rows: Sequence[Row]) -> list[str]:
    return _each_once(rows, lambda row: [" ".join(row.details.data_notes)] if row.details.data_notes else [])


def unlike_baselines(rows: Sequence[Row]) -> bool:
    """Whether one baseline has two scores in one condition."""
    scored = {(row.result.condition, row.details.baseline.name, row.details.baseline.scores.mean) for row in rows}
    return len(scored) > len({(condition, name) for condition, name, _ in scored})


def _each_once(rows: Sequence[Row], sentences_of: Callable[[Row], list[str]]) -> list[str]:
    """Each sentence once, with the rows that it is about unless that is all of them. It keeps its weight."""
    places: dict[tuple[type[str], str], list[Row]] = {}
    for row in rows:
        for sentence in dict.fromkeys(sentences_of(row)):
            places.setdefault((type(sentence), sentence), []).append(row)
    return [
        weight(text if len(own) == len(rows) else f"{naming(own, rows)}: {text}")
        for (weight, text), own in places.items()
    ]


def unequal_axes(details: Details) -> list[str]:
    """What one arm tunes or is given and the other is not. A difference in score may come from that alone."""
    baseline, idea = details.baseline, details.idea
    found = [*_own_axes("idea", idea, baseline), *_own_axes("baseline", baseline, idea)]
    for name in idea.space.keys() & baseline.space.keys():
        both_ranges = name in idea.ranges and name in baseline.ranges
        if not both_ranges and idea.space[name] != baseline.space[name]:
            own, theirs = wording.axis(idea.space[name]), wording.axis(baseline.space[name])
            found.append(f"The arms differ in {name}: {own} for the idea, and {theirs} for the baseline.")
    if details.off and (
        lost := [name for name in baseline.tuned if name in idea.tuned and name not in details.off.tuned]
    ):
        found.append(f"The ablation does not tune {wording.listed(lost)}, which the baseline and the idea do.")
    return sorted(found, key=lambda sentence: not sentence.startswith("Only"))


def _own_axes(role: str, arm: ArmRecord, other: ArmRecord) -> Iterator[str]:
    own = [name for name in arm.space if name not in other.space and not (name in RATE_NAMES and other.ranges)]
    if role == "baseline" and "schedule" in other.inherits:
        own = [name for name in own if name in arm.tuned or name not in SCHEDULE_NAMES]
    if tuned := [name for name in own if name in arm.tuned]:
        yield f"Only the {role} tunes {wording.listed(tuned)}."
    inherited = role == "baseline" and "optimizer" in other.inherits
    if (fixed := [name for name in own if name not in arm.tuned]) and not inherited:
        values = [f"{name} ({wording.axis(arm.space[name])})" for name in fixed]
        yield f"Only the {role} sets {wording.listed(values)}."


def _of_tuning(details: Details) -> Iterator[str]:
    baseline, idea = details.baseline, details.idea
    if (tuner := details.tuner) is None:
        return
    if details.compares_revisions and not any(details.comparison.per_seed_diffs):
        yield "Both revisions give the very same score on every seed. If they should not, the runs miss the change."
        return
    if details.compares_revisions and not idea.tuned:
        yield "Nothing was tuned, so the verdict is about the settings in the code. --set tunes one for each revision."
        return
    if tuner.is_biased:
        yield Serious("The classic protocol is biased: it chooses settings from a fixed grid by their test scores.")
    elif not baseline.ranges:
        # Where neither arm tunes anything, as with two revisions of a script, they are at least treated alike.
        weight = Serious if idea.tuned else str
        yield weight("The baseline has no log_range, so it is not finely tuned. A gain may come from tuning alone.")
    if baseline.trials != idea.trials and not tuner.trials_differ:
        yield f"The baseline had {wording.count(baseline.trials or 0, 'trial')} a seed and the idea {idea.trials}."
    elif not tuner.is_biased and not idea.ranges:
        lacking = "The idea has no" if baseline.ranges else "Neither arm has a"
        yield f"{lacking} log_range, so a difference may be the luck of the listed values."


def _of_cost(details: Details) -> Iterator[str]:
    baseline, idea = details.baseline, details.idea
    for what, own, theirs in (
        ("parameters", idea.parameters, baseline.parameters),
        ("FLOPs", idea.flops, baseline.flops),
    ):
        if own is not None and theirs and abs(own / theirs - 1) > _FAIR:
            weight = Serious if own > theirs else str
            yield weight(f"The idea has {own / theirs:.2f} times the baseline's {what}.")
    if details.same_initial_weights is False and idea.parameters == baseline.parameters:
        yield "The arms start from different weights, which weakens the pairing. nn.share_scope avoids that."


def naming(own: Sequence[Row], rows: Sequence[Row], most: int | None = 2) -> str:
    """The shortest name for some of a grid's rows: by idea, by track, by condition, or one by one."""
    for name_of in (lambda row: row.result.idea, lambda row: row.result.track, lambda row: row.result.condition):
        names = list(dict.fromkeys(map(name_of, own)))
        if sum(name_of(row) in names for row in rows) == len(own):
            return wording.listed(names, most)
    return wording.listed([f"{row.result.idea} on {row.result.condition}" for row in own], most)
