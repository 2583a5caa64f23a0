"""What the arms' scores amount to, in each condition and over all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.core.experiments import worst
from jbench.errors import InvalidExperiment
from jbench.execution.evaluator import Evaluator, Measured
from jbench.experiment.entries import Entry, without
from jbench.experiment.studied import Studied
from jbench.stats.comparison import Comparison, compare, invalidity, mostly_failed, penalised
from jbench.stats.overall import Cell, GridVerdict, judge_each, judge_grid
from jbench.stats.speedup import Speedup
from jbench.stats.unpaired import compare_unpaired
from jbench.stats.verdicts import ALPHA, MIN_SEEDS


@dataclass(frozen=True)
class BaselineBudget:
    """The tuned baseline's scores at a multiple of the idea's budget, and the median seconds of one run."""

    multiple: float
    per_seed: list[float]
    seconds: float | None


@dataclass(kw_only=True, eq=False)
class Outcome:
    """One entry's results. `arms` and `scores` go by role, and in `scores` no diverged seed is left NaN.

    `ablation` compares off with the baseline, and the idea with off. `parts` compares the idea with the arm that
    lacks each part.
    """

    entry: Entry
    arms: dict[str, Studied]
    scores: dict[str, NDArray[Any]]
    constant: NDArray[Any]
    comparison: Comparison
    invalid: str | None
    ablation: tuple[Comparison, Comparison] | None = None
    parts: dict[str, Comparison] = field(default_factory=dict)
    earlier: Sequence[Comparison] = ()
    probes: Measured = field(default_factory=list)
    speedup: Speedup | None = None
    baseline_budgets: list[BaselineBudget] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def at_ceiling(self) -> bool:
        """Whether both arms often reach the very best score of all, which then is likely the best that there is."""
        arms = [self.arms[role].results for role in ("baseline", "idea")]
        tests = np.concatenate([each.test for each in arms])
        for scores in ([each.test for each in arms], [each.validation for each in arms]):
            best = worst(np.concatenate(scores), not self.comparison.lower_is_better)
            shares = [np.mean(each == best) for each in scores]
            if min(shares) >= 1 / 4 and sum(shares) >= 1 and np.isclose(np.median(tests), best, rtol=0.05):
                return min(map(len, scores)) >= MIN_SEEDS
        return False

    @property
    def seeds(self) -> list[int | str]:
        return list(self.entry.finished_seeds or self.arms["idea"].seeds)


@dataclass(frozen=True)
class GridOutcome:
    outcomes: list[Outcome]
    verdict: GridVerdict

    @cached_property
    def part_verdicts(self) -> dict[tuple[Outcome, str], tuple[str | None, float]]:
        """Each part's verdict and p, corrected for all the grid's parts. An invalid row's have none."""
        cells = {
            (each, part): Cell(
                part,
                {},
                each.scores[without(part)],
                each.scores["idea"],
                effect.lower_is_better,
                each.seeds,
                scale=effect.scale,
            )
            for each in self.outcomes
            for part, effect in each.parts.items()
            if not each.invalid
        }
        return dict(zip(cells, judge_each(list(cells.values()), self.outcomes[0].comparison.alpha), strict=True))

    @cached_property
    def run_count(self) -> int:
        return sum(len(studied.every_run) for outcome in self.outcomes for studied in outcome.arms.values())

    @property
    def evaluators(self) -> list[Evaluator]:
        tasks = dict.fromkeys(outcome.entry.task for outcome in self.outcomes)
        return [evaluator for task in tasks for evaluator in task.evaluators.values()]


def judge(
    baseline: NDArray[Any],
    idea: NDArray[Any],
    constant: NDArray[Any],
    lower_is_better: bool,
    scale: str,
    margin: float | None = None,
    alpha: float = ALPHA,
) -> tuple[list[NDArray[Any]], Comparison]:
    """Both arms' scores with the diverged ones charged, and their comparison."""
    scores = penalised([baseline, idea], constant, lower_is_better)
    if not np.isfinite(scores).all():
        raise InvalidExperiment("No run has a finite score, nor has a constant. Check the data and the loss for NaN.")
    return scores, compare(scores[0], scores[1], lower_is_better, margin=margin, alpha=alpha, scale=scale)


def outcome_of(entry: Entry, arms: Mapping[str, Studied], constant: NDArray[Any], alpha: float) -> Outcome:
    lower_is_better = entry.evaluator.lower_is_better
    tests = {role: studied.results.test for role, studied in arms.items()}
    margin, scale, invalid = entry.design.margin, entry.track.scale, None
    if entry.paired:
        (baseline, idea), comparison = judge(
            tests["baseline"], tests["idea"], constant, lower_is_better, scale, margin, alpha
        )
        invalid = invalidity(baseline, constant, lower_is_better)
    else:
        baseline, idea = penalised([tests["baseline"], tests["idea"]], None, lower_is_better)
        comparison = compare_unpaired(baseline, idea, lower_is_better, margin=margin, alpha=alpha)
    invalid = invalid or mostly_failed(int((~np.isfinite(tests["baseline"])).sum()), len(baseline))
    outcome = Outcome(
        entry=entry,
        arms=dict(arms),
        scores={"baseline": baseline, "idea": idea},
        constant=constant,
        comparison=replace(comparison, verdict=None, system_worked=False) if invalid else comparison,
        invalid=invalid,
    )
    for role in arms.keys() - {"baseline", "idea"}:
        outcome.scores[role] = penalised([baseline, idea, tests[role]], constant, lower_is_better)[2]
    for part in entry.idea.parts or ():
        outcome.parts[part] = compare(outcome.scores[without(part)], idea, lower_is_better, alpha=alpha, scale=scale)
    if "off" in arms:
        off = outcome.scores["off"]
        outcome.ablation = (
            compare(baseline, off, lower_is_better, alpha=alpha, scale=scale),
            compare(off, idea, lower_is_better, alpha=alpha, scale=scale),
        )
    return outcome


def cell_of(outcome: Outcome) -> Cell:
    entry = outcome.entry
    return Cell(
        track=entry.track.name,
        at=dict(entry.at),
        baseline=outcome.scores["baseline"],
        idea=outcome.scores["idea"],
        lower_is_better=entry.evaluator.lower_is_better,
        seeds=outcome.seeds if entry.paired else None,
        paired=entry.paired,
        scale=entry.track.scale,
    )


def conclude(outcomes: Sequence[Outcome]) -> GridOutcome:
    """Pool each idea's conditions. One whose baseline learned nothing counts neither way."""
    cells: dict[str, list[Cell]] = {}
    for outcome in outcomes:
        if not outcome.invalid:
            cells.setdefault(outcome.entry.idea.name, []).append(cell_of(outcome))
    verdict = judge_grid(cells, outcomes[0].comparison.alpha) if cells else GridVerdict([], None, [])
    return GridOutcome(list(outcomes), verdict)
