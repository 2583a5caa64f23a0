"""What every protocol ends with: an arm's pick for each seed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.execution.evaluator import Results
from jbench.experiment.ledger import Trained
from jbench.experiment.pilot import Tuning
from jbench.experiment.recording import ScoredRun
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting


@dataclass(frozen=True, kw_only=True)
class Studied:
    """An arm's pick for each seed.

    Attributes:
        arm: The arm that was tuned.
        tuning: What its pilot found.
        seeds: The evaluation seeds.
        picks: The setting that each seed chose.
        results: The results of those picks. A diverged pick's test score is NaN.
        tried: The setting of every run after the pilot.
        trials: How many runs the last seed chose among.
        diverged_runs: How many runs after the pilot diverged.
        seconds: The time that the runs after the pilot took.
        last_line: `[seeds, trials]`: the validation scores of the evenly spaced trials that each seed picked from last.
        seed_offset: What was added to each seed for the runs behind `results`.
        finished: Under `lean`, every run, from which more seeds go on.
        every_run: The scores of all its runs, the pilot's too. The grid records them, and not the protocol.
    """

    arm: Arm
    tuning: Tuning
    seeds: list[int]
    picks: list[Setting]
    results: Results
    tried: list[Setting]
    trials: int
    diverged_runs: int
    seconds: float
    last_line: NDArray[Any] | None = None
    seed_offset: int = 0
    finished: Trained | None = None
    every_run: Sequence[ScoredRun] = ()

    @property
    def runs(self) -> list[tuple[Setting, int]]:
        """Each pick, with the seed that it was scored on."""
        return [(pick, seed + self.seed_offset) for pick, seed in zip(self.picks, self.seeds, strict=True)]

    @property
    def typical(self) -> Setting:
        """The choices that most seeds picked, with the median of those seeds' values for each range."""
        choices = [repr([pick[name] for name in self.arm.choices]) for pick in self.picks]
        commonest = statistics.mode(choices)
        picks = [pick for pick, own in zip(self.picks, choices, strict=True) if own == commonest]
        return picks[0] | {name: float(statistics.median(pick[name] for pick in picks)) for name in self.arm.ranges}

    def then(self, more: "Studied") -> "Studied":
        """These seeds, followed by more from the same pilot."""
        lines = [each.last_line for each in (self, more) if each.last_line is not None]
        return replace(
            self,
            seeds=self.seeds + more.seeds,
            picks=self.picks + more.picks,
            results=Results.concatenate([self.results, more.results]),
            tried=self.tried + more.tried,
            diverged_runs=self.diverged_runs + more.diverged_runs,
            seconds=self.seconds + more.seconds,
            last_line=np.concatenate(lines) if lines else None,
        )
