"""A line of commits as one experiment: neighbours share their runs, and a commit that does not run is bridged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError, Serious, Voiding
from jbench.execution.evaluator import OutOfRuns
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.experiment import doubts
from jbench.experiment.design import Design, needs_fresh_seeds
from jbench.experiment.grid import GridArm, at_once
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.stats.history import FUTILE, Step, judge_steps
from jbench.stats.permutation import permutation_test
from jbench.stats.verdicts import ALPHA


@dataclass(frozen=True)
class Judged:
    """The step from the commit at the position `against`, with what should be said of it."""

    step: Step
    against: int
    warnings: Sequence[str]


@dataclass(frozen=True)
class HistoryOutcome:
    """All goes by a commit's position, the oldest being 0. `total` leads to the commit at `last`.

    Attributes:
        steps: For each commit that runs, but the first of them. It is empty if only the ends were run.
        scores: Each commit's scores on the seeds of the first look, which all share.
        failures: Why a commit does not run.
    """

    total: Judged
    last: int
    steps: Mapping[int, Judged]
    scores: Mapping[int, NDArray[Any]]
    failures: Mapping[int, str]
    warnings: list[str]


@dataclass
class History:
    """`arms` has an arm for each commit, oldest first. Commits with the same files have the same one."""

    evaluator: ScriptEvaluator
    arms: Sequence[Arm]
    design: Design
    _failures: dict[Arm, str] = field(default_factory=dict)
    _scored: dict[Arm, Studied] = field(default_factory=dict)
    _afresh: bool = False

    def __post_init__(self) -> None:
        self._tuned = {arm: GridArm(self.evaluator, arm, arm, "idea", self.design, 1.0, arm.name) for arm in self.arms}
        self._first_look = min(self.design.looks)

    @property
    def expected_runs(self) -> int:
        """Those of the first look."""
        return len(self._tuned) * self._tuned[self.arms[0]].expected_runs

    def run(self) -> HistoryOutcome:
        first, last = self._ends()
        warnings: list[str] = []
        running, steps = [first, last], dict[int, Judged]()
        if not (self._voiding(first) and self._voiding(last)):  # Or no run would be of any use.
            try:
                running = self._start(range(first, last + 1))
            except OutOfRuns:
                warnings.append(Serious("--max-runs left too few runs to test the commits, so there is only a total."))
        total = self._judge([first, last], futile={})[last]
        if not (warnings or (self._voiding(first) and self._voiding(last))):
            steps = self._judge(running, FUTILE)
        if any(each.step.cut_short for each in (total, *steps.values())):
            warnings.append("--max-runs ended the search early, so what is inconclusive may only lack seeds.")
        if (first, last) != (0, len(self.arms) - 1):
            names = self.arms[first].name, self.arms[last].name
            warnings.append(Serious("An end of the range does not run, so the total is from {} to {}.".format(*names)))
        for i in running:
            warnings += [text for text in self._warnings(i) if not isinstance(text, Voiding)]
        return HistoryOutcome(
            total=total,
            last=last,
            steps=steps,
            scores={i: self._studied(i).results.test[: self._first_look] for i in running},
            failures={i: self._failures[arm] for i, arm in enumerate(self.arms) if arm in self._failures},
            warnings=warnings,
        )

    def _ends(self) -> tuple[int, int]:
        """The first and the last commit that run. If neither end does, the command is more likely at fault."""
        positions = range(len(self.arms))
        if self._start([0, positions[-1]]):
            first, last = (next(i for i in order if self._start([i])) for order in (positions, reversed(positions)))
            if first < last:
                return first, last
        raise JbenchError(self._failures.get(self.arms[-1]) or self._failures[self.arms[0]])

    def _start(self, positions: Sequence[int]) -> list[int]:
        """Give these commits their first seeds, and return those that run."""

        def start(tuned: GridArm) -> None:
            arm, self.evaluator.stage = tuned.arm, tuned.stage
            runs = [(arm.middle(), seed) for seed in self.design.evaluation_seeds(1 if arm.tuned else self._first_look)]
            if failure := self.evaluator.failure(arm, runs):
                self._failures[arm] = failure
                return
            lacking = int(np.isnan(tuned.reach(self._first_look).results.test[: self._first_look]).sum())
            if 2 * lacking > self._first_look:
                self._failures[arm] = f"{arm.name} has no score on {lacking} of {self._first_look} seeds."
            else:
                self.evaluator.arm_facts(arm, arm.middle())  # It may take runs, which --max-runs may lack later.

        arms = dict.fromkeys(self.arms[i] for i in positions)
        at_once(start, [self._tuned[arm] for arm in arms if arm not in self._failures])
        running = [i for i in positions if self.arms[i] not in self._failures]
        self._afresh = self._afresh or needs_fresh_seeds(self.evaluator, arms)
        self._score(running, self._first_look)
        return running

    def _score(self, positions: Sequence[int], n: int) -> None:
        def score(tuned: GridArm) -> None:
            self._scored[tuned.arm] = tuned.scored(n, self._afresh)

        at_once(score, [self._tuned[arm] for arm in dict.fromkeys(self.arms[i] for i in positions)])

    def _judge(self, positions: Sequence[int], futile: Mapping[int, float]) -> dict[int, Judged]:
        def scores_of(versions: Sequence[int], n: int) -> dict[int, NDArray[Any]] | None:
            try:
                self._score([positions[version] for version in versions], n)
            except OutOfRuns:
                return None
            return {version: self._studied(positions[version]).results.test[:n] for version in versions}

        looks = self.design.looks
        if all(map(self._voiding, positions)):
            looks = dict([min(looks.items())])
        steps = judge_steps(scores_of, len(positions), self.evaluator.lower_is_better, looks, futile)
        pairs = zip(pairwise(positions), steps.values(), strict=True)
        return {after: self._doubted(step, before, after) for (before, after), step in pairs}

    def _doubted(self, step: Step, before: int, after: int) -> Judged:
        """A step that cannot be trusted has no verdict."""
        warnings = list(dict.fromkeys([*self._voiding(before), *self._voiding(after)]))
        if step.practical_verdict in ("helps", "harms"):
            loser, winner = map(
                self._studied, (before, after) if step.practical_verdict == "helps" else (after, before)
            )
            changes = step.after - step.before
            struck = doubts.struck(self.evaluator, loser, winner)[: len(changes)]
            if struck.any() and not _shows(changes[~struck], changes.mean()):
                warnings.append(doubts.rests_on_crashes(loser.arm.name, struck))
            if how := doubts.longer(self.evaluator, winner, loser):
                warnings.append(
                    Serious(f"Beside {loser.arm.name}, {winner.arm.name} {how}, which may be all its lead.")
                )
            warnings += doubts.of_reuse(self.evaluator, [loser.arm, winner.arm], float(changes.mean()))
        if any(isinstance(text, Voiding) for text in warnings):
            step = replace(step, practical_verdict=None)
        return Judged(step, before, warnings)

    def _studied(self, position: int) -> Studied:
        return self._scored[self.arms[position]]

    def _warnings(self, position: int) -> list[str]:
        studied = self._studied(position)
        of_tuning = [type(text)(f"For {studied.arm.name}, {text}.") for text in studied.tuning.warnings]
        return [*self.evaluator.arm_facts(studied.arm, studied.picks[0]).warnings, *of_tuning]

    def _voiding(self, position: int) -> list[str]:
        return [text for text in self._warnings(position) if isinstance(text, Voiding)]


def _shows(changes: NDArray[Any], direction: float) -> bool:
    return bool(len(changes) and changes.mean() * direction > 0 and permutation_test(changes) < ALPHA)
