"""The experiment: tune every arm in every condition, score them on paired seeds, and test the differences."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from jbench.errors import Voiding
from jbench.execution.evaluator import Evaluator, OutOfRuns
from jbench.experiment import doubts, fairness
from jbench.experiment.design import Design, depends_on, needs_fresh_seeds, scored_afresh, tune
from jbench.experiment.entries import Entry, opponent_of
from jbench.experiment.outcomes import BaselineBudget, GridOutcome, Outcome, conclude, outcome_of
from jbench.experiment.recording import Recorder
from jbench.experiment.studied import Studied
from jbench.experiment.toys import toy_warnings
from jbench.spec.arm import Arm
from jbench.stats.comparison import Comparison, on_scale, penalised
from jbench.stats.no_harm import loss_of
from jbench.stats.overall import label
from jbench.stats.speedup import Speedup, next_multiple, speedup


@dataclass(eq=False)
class GridArm:
    """An arm in one condition, with the seeds that it has been tuned on so far."""

    evaluator: Evaluator
    arm: Arm
    opponent: Arm
    role: str
    design: Design
    budget: float
    stage: str
    studied: Studied | None = None
    _afresh: Studied | None = None

    def reach(self, n: int) -> Studied:
        if self.studied is None or len(self.studied.seeds) < n:
            self.evaluator.stage = self.stage
            self.evaluator.prepare(self.arm)
            studied = tune(
                cast(Evaluator, self._recorder), self.arm, self.design, n, self.opponent, self.role, self.studied
            )
            self.studied = replace(studied, every_run=list(self._recorder.runs.values()))
        return self.studied

    def scored(self, n: int, afresh: bool) -> Studied:
        """As `reach`. With `afresh`, each pick's score is that of one more run on a fresh seed."""
        studied = self.reach(n)
        if not afresh:
            return studied
        if self._afresh is None or self._afresh.seeds != studied.seeds:
            studied = scored_afresh(cast(Evaluator, self._recorder), studied)
            self._afresh = replace(studied, every_run=list(self._recorder.runs.values()))
        return self._afresh

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.evaluator)

    @cached_property
    def expected_runs(self) -> int:
        return self.design.tuner.cost(self.design.search(self.arm, min(self.design.looks), self.opponent, self.role))


@dataclass
class Grid:
    """Arms × conditions × paired seeds. Ideas that meet the same baseline in a condition share its runs."""

    entries: Sequence[Entry]
    with_speedup: bool = False
    _arms: dict[Hashable, GridArm] = field(default_factory=dict)

    def arms(self) -> list[GridArm]:
        every = (self._arm(entry, role) for entry in self.entries for role in entry.arms)
        return list(dict.fromkeys(every))

    def prepare(self) -> None:
        """Make every arm ready, so that a mistake shows before anything trains."""
        for entry in self.entries:
            for role, arm in entry.arms.items():
                entry.evaluator.prepare(arm, entry.probes(role))
            if self.with_speedup and not entry.evaluator.trains_recipes:  # The arm may take no budget.
                entry.task.at(2 * entry.budget).prepare(entry.arms["baseline"])

    def run(self) -> GridOutcome:
        outcomes: list[Outcome] = []
        for look in range(len(self.entries[0].design.looks)):
            try:
                self._reach_all(look)
                before, outcomes = outcomes, [self._outcome(entry, look) for entry in self.entries]
            except OutOfRuns:
                if not outcomes:
                    raise
                for outcome in outcomes:
                    outcome.warnings.append("--max-runs allowed no more seeds, so the answer is not settled.")
                break
            for earlier, outcome in zip(before, outcomes, strict=False):
                outcome.earlier = [*earlier.earlier, earlier.comparison]
            result = conclude(outcomes)
            if self._is_void() or _settled(result):
                break
        doubts.add_to(result)
        toys: dict[GridArm, list[str]] = {}
        for outcome in outcomes:
            baseline = self._arm(outcome.entry, "baseline")
            if baseline not in toys:
                toys[baseline] = toy_warnings(baseline.evaluator, outcome.arms["baseline"])
            outcome.warnings += [*toys[baseline], *fairness.warnings(outcome)]
            if probes := outcome.entry.idea.probes:
                candidate, evaluator = outcome.arms["idea"], outcome.entry.evaluator
                evaluator.stage = "probes"
                outcome.probes = evaluator.probe(candidate.arm, candidate.runs, probes)
            if self.with_speedup and not outcome.invalid:
                self._find_speedup(outcome)
        return result

    def _arm(self, entry: Entry, role: str, multiple: float = 1.0) -> GridArm:
        arms, evaluator = entry.arms, entry.task.at(entry.budget * multiple)
        arm, opponent = arms[role], arms[opponent_of(role)]
        key: Hashable = (entry, role)
        if role == "baseline":
            key = (evaluator, entry.design, entry.baseline_key, depends_on(arm, opponent))
        if key not in self._arms:
            stage = role if multiple == 1 else f"{role} at {multiple:g} times the budget"
            if len(self.entries) > 1:
                where = label(entry.track.name, dict(entry.at))
                stage = f"{entry.idea.name if role == 'idea' else stage} on {where}"
            self._arms[key] = GridArm(evaluator, arm, opponent, role, entry.design, entry.budget * multiple, stage)
        return self._arms[key]

    def _reach_all(self, look: int) -> None:
        at_once(lambda arm: arm.reach(list(arm.design.looks)[look]), self.arms())

    def _is_void(self) -> bool:
        """Whether no number of seeds would help. Asking may take a script's runs, so it comes before more seeds do."""
        facts = [each.evaluator.arm_facts(each.arm, each.studied.picks[0]) for each in self.arms() if each.studied]
        return any(isinstance(warning, Voiding) for each in facts for warning in each.warnings)

    def _outcome(self, entry: Entry, look: int) -> Outcome:
        n, alpha = list(entry.design.looks.items())[look]
        afresh = needs_fresh_seeds(entry.evaluator, entry.arms.values())
        arms = {role: self._arm(entry, role).scored(n, afresh) for role in entry.arms}
        baseline = arms["baseline"]
        constant = entry.evaluator.constant(baseline.arm, [(baseline.tuning.centre, seed) for seed in baseline.seeds])
        return outcome_of(entry, arms, constant, alpha)

    def _find_speedup(self, outcome: Outcome) -> None:
        """Run the baseline, tuned anew, at other budgets until it brackets the idea's score."""
        entry, idea = outcome.entry, outcome.scores["idea"]
        lower_is_better = entry.evaluator.lower_is_better
        scores = {1.0: outcome.scores["baseline"]}
        width = entry.evaluator.width(outcome.arms["idea"].arm, outcome.arms["idea"].picks[0])
        seconds = {1.0: _seconds_at(width, entry.evaluator, outcome.arms["baseline"])}
        while (multiple := next_multiple(*_on_scale(idea, scores, entry.track.scale), lower_is_better)) is not None:
            studied = self._arm(entry, "baseline", multiple).scored(
                len(idea), afresh=bool(outcome.arms["idea"].seed_offset)
            )
            scores[multiple] = penalised([studied.results.test, scores[1.0]], outcome.constant, lower_is_better)[0]
            seconds[multiple] = _seconds_at(width, self._arm(entry, "baseline", multiple).evaluator, studied)
        outcome.baseline_budgets = [
            BaselineBudget(multiple, scores[multiple].astype(float).tolist(), seconds[multiple])
            for multiple in sorted(scores)
        ]
        outcome.speedup = speedup_of(
            idea,
            seconds_a_run(outcome.arms["idea"]),
            outcome.baseline_budgets,
            outcome.comparison,
        )


def at_once(work: Callable[[GridArm], object], arms: Sequence[GridArm]) -> None:
    """Do this for each arm, in as many threads as their evaluators take."""
    threads = min((arm.evaluator.concurrent_arms for arm in arms), default=1)
    if threads == 1:
        for arm in arms:
            work(arm)
        return
    pool = ThreadPoolExecutor(threads, "jbench-arm")
    try:
        for future in wait([pool.submit(work, arm) for arm in arms], return_when=FIRST_EXCEPTION).done:
            future.result()
    except OutOfRuns:
        pool.shutdown(cancel_futures=True)  # The experiment goes on with what it has, so no run may be left over.
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After an error, closing the evaluators ends the rest.


def seconds_a_run(studied: Studied) -> float | None:
    """The median time of the chosen runs that finished."""
    seconds = studied.results.seconds[np.isfinite(studied.results.test)]
    if not seconds.any():  # None finished, or none was timed.
        return None
    return float(np.median(seconds)) or None


def _seconds_at(width: int | None, evaluator: Evaluator, studied: Studied) -> float | None:
    """A device trains more runs a second in a wider chunk, so the baseline is timed at the idea's width."""
    if width is None or evaluator.width(studied.arm, studied.picks[0]) in (None, width):
        return seconds_a_run(studied)
    return evaluator.seconds_at(studied.arm, studied.runs[0], width)


def speedup_of(
    idea: ArrayLike, idea_seconds: float | None, budgets: Sequence[BaselineBudget], comparison: Comparison
) -> Speedup:
    """The speed-up from just what a report stores, so that an audit gets the same figures."""
    seconds = {budget.multiple: budget.seconds for budget in budgets if budget.seconds}
    timed = idea_seconds is not None and len(seconds) == len(budgets)
    return speedup(
        *_on_scale(idea, {budget.multiple: budget.per_seed for budget in budgets}, comparison.scale),
        comparison.lower_is_better,
        idea_seconds=idea_seconds if timed else None,
        baseline_seconds=seconds if timed else None,
        alpha=comparison.alpha,
    )


def _on_scale(idea: ArrayLike, baseline: Mapping[float, ArrayLike], scale: str) -> tuple[Any, dict[float, Any]]:
    return on_scale(idea, scale), {multiple: on_scale(scores, scale) for multiple, scores in baseline.items()}


def _settled(result: GridOutcome) -> bool:
    """Whether more seeds are needless: each idea has a verdict, or its margin is ruled out in every condition."""
    if feared := result.outcomes[0].entry.design.feared_loss:
        found = [loss_of(feared, each.comparison) for each in result.outcomes if not each.invalid]
        return "exceeded" in found or "undecided" not in found
    for overall in result.verdict.overall:
        own = [each.comparison for each in result.outcomes if each.entry.idea.name == overall.idea and not each.invalid]
        ruled_out = all(each.margin and each.margin["status"] == "ruled out" for each in own)
        if overall.practical_verdict not in ("helps", "harms") and not ruled_out:
            return False
    return bool(result.verdict.overall)
