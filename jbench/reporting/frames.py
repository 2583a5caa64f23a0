"""A report's numbers as records, from which its data frames and CSV files are made."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from jbench.errors import JbenchError
from jbench.execution.evaluator import Results
from jbench.experiment.outcomes import GridOutcome
from jbench.reporting import wording
from jbench.reporting.findings import MOST_RUNS, Findings, GridFindings, Row
from jbench.spec.track import Splits

Record = dict[str, Any]
PART_COLUMNS = ["part", "delta_pct", "ci_low_pct", "ci_high_pct", "p_value", "practical_verdict"]
_RUN_COLUMNS = ("name", "track", "arm", "seed", "validation", "test")


class Unsaved(NamedTuple):
    """What one row knows and its JSON does not. `chosen` has each seed's chosen run, by role."""

    chosen: dict[str, Results]
    curve_steps: Sequence[int] | None
    data: Callable[[int], Splits | None] | None


def unsaved(grid: GridOutcome) -> list[Unsaved]:
    found = []
    for outcome in grid.outcomes:
        evaluator = outcome.entry.evaluator
        chosen = {role: studied.results for role, studied in outcome.arms.items()}
        data = evaluator.data_of if evaluator.trains_recipes else None
        found.append(Unsaved(chosen, evaluator.task_facts().curve_steps, data))
    return found


def of_each_row(findings: Findings, records_of: Callable[[Row], Iterator[Record]]) -> list[Record]:
    """In a grid each record begins with the idea's `name`, its `track` and the values of `--over`."""
    found = []
    for row in findings.rows:
        where = {"name": row.result.idea, "track": row.result.track, **row.result.at}
        found += [where | record if isinstance(findings, GridFindings) else record for record in records_of(row)]
    return found


def seeds(row: Row) -> Iterator[Record]:
    details = row.details
    if not details.comparison.paired:
        yield from ({role: score} for role in ("baseline", "idea") for score in details.arms[role].scores.per_seed)
        return
    baseline, idea = details.baseline.scores.per_seed, details.idea.scores.per_seed
    found: list[Record] = [
        {"seed": seed, "baseline": theirs, "idea": own, "difference": own - theirs}
        for seed, theirs, own in zip(details.reproduce.seeds, baseline, idea, strict=True)
    ]
    for role, arm in details.arms.items():
        scores, diverged = arm.scores.per_seed, set(arm.diverged_seeds)
        for i, setting in enumerate(arm.per_seed_cfg):
            found[i] |= {role: scores[i], f"{role}_diverged": i in diverged}
            found[i] |= {f"{role}_{axis}": value for axis, value in setting.items()}
    yield from found


def trials(row: Row) -> Iterator[Record]:
    """All arms have all the axes, so that the columns keep their order."""
    axes = dict.fromkeys(axis for arm in row.details.arms.values() if arm.runs for axis in arm.runs.settings)
    for role, arm in row.details.arms.items():
        if (runs := arm.runs) is None:
            raise JbenchError(
                f"This report does not list its runs: it is of an earlier release, or has more than {MOST_RUNS:,}. "
                "Run it again, or a part of it: stored runs make that quick."
            )
        for i, seed in enumerate(runs.seeds):
            setting = {
                f"axis_{axis}" if axis in _RUN_COLUMNS else axis: runs.settings[axis][i]
                if axis in runs.settings
                else None
                for axis in axes
            }
            yield {"arm": role, "seed": seed, **setting, "validation": runs.validation[i], "test": runs.test[i]}


def parts(row: Row) -> Iterator[Record]:
    for part in row.details.parts:
        effect, verdict = part.effect, wording.part_verdict(part, row.result)
        values = (part.part, effect.delta_pct, effect.ci_low_pct, effect.ci_high_pct, part.p_value, verdict)
        yield dict(zip(PART_COLUMNS, values, strict=True))


def curves(results: Results, seeds: Sequence[int | str], steps: Sequence[int] | None) -> Iterator[Record]:
    """Where the steps are not known, as for a script that gives none, `step` counts the points from 1."""
    points = max(results.train_curve.shape[1], results.validation_curve.shape[1])
    at = steps if steps and len(steps) == points else range(1, points + 1)
    for seed, train, validation in zip(seeds, results.train_curve, results.validation_curve, strict=True):
        for step, loss, score in zip_longest(at, train.tolist(), validation.tolist(), fillvalue=np.nan):
            yield {"seed": seed, "step": step, "train": loss, "validation": score}
