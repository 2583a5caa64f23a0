"""Whether a script takes its seed or its budget, and then does nothing with it."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jbench.errors import Serious, Voiding
from jbench.execution.scripts.describing import Describer
from jbench.execution.scripts.loaded import ScriptRun
from jbench.execution.scripts.outcomes import Outcome
from jbench.execution.scripts.rechecking import REPEATS

Ended = Sequence[tuple[ScriptRun, Outcome]]

_SEEDS = 4  # Two seeds may well tie in an accuracy.
# Shares of the score. A GPU's jitter stays below the first, and that of training for a fixed time below the second.
_ALIKE, _CLOSE = 4e-4, 5e-3
_SIXTH_DIGIT = 2e-5  # The jitter of a small score.
# In multiples of the jitter: what jitter alone hardly ever reaches, what it rarely does, and what it mostly does not.
_FAR_BEYOND, _BEYOND, _ABOVE = 12, 4, 2.5


@dataclass
class Inquiry:
    """Asks one arm, with as few further runs as will do.

    Attributes:
        scored: The arm's runs that have a score, the first seed's first.
        lower_is_better: The score's direction.
        plan: Gives the arm's run of a setting on a seed.
        finish: Gives the outcomes of runs.
    """

    scored: Ended
    lower_is_better: bool
    plan: Callable[[Mapping[str, object], int], ScriptRun]
    finish: Callable[[Sequence[ScriptRun]], list[Outcome]]

    @cached_property
    def of_seed(self) -> list[str]:
        """Seeds are tuned at settings of their own, so a script that ignores its seed shows only in more runs."""
        name = self._best.arm.name
        if not (_are_close(self._on_seeds(2)) and _are_close(outcomes := self._on_seeds(_SEEDS))):
            return []
        spread = statistics.stdev(each.scores[1] for each in outcomes)
        are_copies = all(each.is_like(outcomes[0]) for each in outcomes)
        if are_copies or (_are_alike(outcomes) and spread < _FAR_BEYOND * self._jitter):
            return [
                Voiding(
                    f"{name} ignores its seed: {len(outcomes)} seeds gave the same result, as nearly as one seed "
                    "repeats. Copies of one run give a p-value and an interval that mean nothing. "
                    "Draw all random numbers from the seed."
                )
            ]
        if spread < _ABOVE * self._jitter:
            return [
                Serious(
                    f"{name} may ignore its seed: its seeds differ hardly more than repeats of one seed do. If the "
                    "code fixes a seed of its own, the verdict speaks for that one alone."
                )
            ]
        return []

    def of_budget(self, by_budget: Mapping[float, Ended]) -> Iterator[str]:
        """From the settings and seeds that scored both at the smallest budget and at the largest."""
        if len(by_budget) < 2:
            return
        short, long = (
            {Describer().describe(run.arguments | {"budget": 1}): outcome for run, outcome in by_budget[budget]}
            for budget in (min(by_budget), max(by_budget))
        )
        pairs = [(short[key], long[key]) for key in short if key in long]
        if len(pairs) > 1 and self._make_no_difference(pairs):
            yield Voiding(
                f"{self._best.arm.name} ignores its budget: it scores the same at {min(by_budget):g} and at "
                f"{max(by_budget):g} times its training. So a speed-up or a trend means nothing. "
                "Scale the number of steps with the budget."
            )

    def _make_no_difference(self, pairs: Sequence[tuple[Outcome, Outcome]]) -> bool:
        if all(short.scores == long.scores for short, long in pairs):
            return True
        takes_longer = statistics.median(long.seconds / (short.seconds or math.inf) for short, long in pairs) > 1.25
        if takes_longer and not all(map(_are_alike, pairs)):
            return False
        changes = [long.scores[1] - short.scores[1] for short, long in pairs]
        if abs(statistics.mean(changes)) > _BEYOND * statistics.stdev(changes) / math.sqrt(len(changes)):
            return False
        return math.sqrt(statistics.mean(change**2 for change in changes) / 2) <= _BEYOND * self._jitter

    @cached_property
    def _best(self) -> ScriptRun:
        """The first seed's best run. At a setting that learns nothing, all seeds may score alike."""
        first = [(run, outcome) for run, outcome in self.scored if run.seed == self.scored[0][0].seed]
        return (min if self.lower_is_better else max)(first, key=lambda each: each[1].scores)[0]

    def _on_seeds(self, n: int) -> list[Outcome]:
        """The best setting on at least this many seeds."""
        known = [run.seed for run, _ in self.scored if run.setting == self._best.setting]
        seeds = list(dict.fromkeys([*known, *(self._best.seed ^ i for i in range(n))]))[: max(n, len(known))]
        return self.finish([self.plan(self._best.setting, seed) for seed in seeds])

    @cached_property
    def _jitter(self) -> float:
        """The standard deviation of the test score between runs of one setting and seed."""
        runs = [self._best, *(self._best.twin(f"repeat{i}") for i in range(1, REPEATS))]
        if Outcome.is_like(*self.finish(runs[:2])):
            return 0.0
        scores = [each.scores[1] for each in self.finish(runs) if each.scored]
        return statistics.stdev(scores) if scores[1:] else 0.0


def _are_alike(outcomes: Sequence[Outcome]) -> bool:
    return _agree(outcomes, _ALIKE)


def _are_close(outcomes: Sequence[Outcome]) -> bool:
    return _agree(outcomes, _CLOSE)


def _agree(outcomes: Sequence[Outcome], share: float) -> bool:
    """A training loss tells apart what an accuracy of 1 does not."""
    if not all(each.scored for each in outcomes):
        return False
    numbers = np.array([[*each.scores, np.nansum(each.result.get("train_curve", []))] for each in outcomes])
    sizes = np.abs(numbers).max(axis=0)
    return bool((np.ptp(numbers, axis=0) <= np.maximum(share * sizes, np.minimum(_SIXTH_DIGIT, sizes / 50))).all())
