"""How an experiment is run: its protocol, its seeds, and when it looks at the evidence."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from jbench.errors import InvalidExperiment, JbenchError, choose
from jbench.execution.evaluator import Evaluator
from jbench.experiment.classic import Classic
from jbench.experiment.independent import Independent
from jbench.experiment.lean import Lean
from jbench.experiment.protocol import FRESH_SEEDS, Protocol, Search, equal_lists, shared_lists, shared_ranges
from jbench.experiment.studied import Studied
from jbench.experiment.studies import Studies
from jbench.spec.arm import Arm
from jbench.stats.comparison import check_margin
from jbench.stats.permutation import MAX_PAIRS
from jbench.stats.verdicts import ALPHA, LOOKS, MIN_SEEDS

PROTOCOLS: dict[str, Protocol] = {
    "independent": Independent(),
    "studies": Studies(),
    "lean": Lean(),
    "classic": Classic(),
}
_BLOCK = 1_000_000


@dataclass(frozen=True)
class Design:
    """How an experiment is run.

    Attributes:
        seeds: The number of paired seeds, or "auto" to add seeds until the evidence is clear.
        seed: Which set of seeds to use. Each value owns a million of them.
        protocol: How the arms are tuned: a name in `PROTOCOLS`.
        margin: A gain in percent that the experiment should find or rule out.
        preliminary: Take the upper half of the million, so that a later experiment sees fresh seeds.
        seeds_pick_choices: Let each seed pick again in a list that both arms tune. Without it the pilot picks for all
            seeds, which gives too many false verdicts, and is how reports up to version 2 were made.
        feared_loss: A loss in percent. With it, "auto" adds seeds until that is ruled out or shown.

    Examples:
        >>> Design(seeds=8, seed=1, protocol="lean").evaluation_seeds(8)
        range(1000000, 1000008)
    """

    seeds: int | str = 16
    seed: int = 0
    protocol: str = "studies"
    margin: float | None = None
    preliminary: bool = False
    seeds_pick_choices: bool = True
    feared_loss: float | None = None

    def __post_init__(self) -> None:
        choose("protocol", self.protocol, PROTOCOLS)
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise JbenchError(f"seed is a whole number from 0 to {2**32 - 1}, not {self.seed!r}.")
        check_margin(self.margin)
        if self.seeds == "auto":
            if self.tuner.is_biased:
                raise JbenchError(f"Seeds 'auto' need a protocol without bias. Give {self.protocol} a number of seeds.")
        elif not (isinstance(self.seeds, Integral) and 1 <= int(self.seeds) <= MAX_PAIRS):
            raise JbenchError(
                f"seeds is 'auto' or a whole number from {MIN_SEEDS} to {MAX_PAIRS:,}, not {self.seeds!r}."
            )
        elif int(self.seeds) < MIN_SEEDS:
            raise InvalidExperiment(
                f"With {self.seeds} seeds p cannot fall below {ALPHA}. Use at least {MIN_SEEDS} seeds."
            )

    @property
    def tuner(self) -> Protocol:
        return PROTOCOLS[self.protocol]

    @property
    def looks(self) -> dict[int, float]:
        """The numbers of seeds at which the evidence is tested, each with its threshold."""
        return LOOKS if self.seeds == "auto" else {int(self.seeds): ALPHA}

    @property
    def pilot_seeds(self) -> range:
        """The seeds that only tune, and are never evaluated."""
        return self.evaluation_seeds(_BLOCK // 2)[_BLOCK // 2 - self.tuner.pilot_seeds :]

    def evaluation_seeds(self, n: int) -> range:
        """The first `n` of the seeds whose test scores are compared."""
        first = int(self.seed) * _BLOCK + self.preliminary * _BLOCK // 2
        return range(first, first + n)

    def search(self, arm: Arm, n: int, opponent: Arm, role: str) -> Search:
        """The tuning of an arm on the first `n` seeds."""
        return Search(
            arm=arm,
            opponent=opponent,
            seeds=self.evaluation_seeds(n),
            pilot_seeds=self.pilot_seeds,
            ranges=shared_ranges(arm, opponent),
            lists=shared_lists(arm, opponent) if self.seeds_pick_choices else [],
            is_baseline=role == "baseline",
        )


def tune(
    evaluator: Evaluator, arm: Arm, design: Design, n: int, opponent: Arm, role: str, so_far: Studied | None = None
) -> Studied:
    """An arm's scores on the design's first `n` seeds. `so_far` is an earlier result of this call, for fewer."""
    if so_far and len(so_far.seeds) >= n:
        return so_far
    return design.tuner.tune(evaluator, design.search(arm, n, opponent, role), so_far)


def needs_fresh_seeds(evaluator: Evaluator, arms: Collection[Arm]) -> bool:
    """Whether picks were made by the very score that is compared. All these arms are then scored afresh."""
    return any(arm.tuned for arm in arms) and any(evaluator.has_one_score(arm) for arm in arms)


def scored_afresh(evaluator: Evaluator, studied: Studied) -> Studied:
    """Each pick trained once more on a fresh seed, so that it keeps none of the luck that won."""
    afresh = replace(studied, seed_offset=FRESH_SEEDS)
    results = evaluator.evaluate(studied.arm, afresh.runs)
    seconds = studied.seconds + float(results.seconds.sum())
    # Where no trial had a score, the pick shows only where the range lies, and so would its fresh run.
    picked = studied.results.validation
    results = replace(results, validation=picked, test=np.where(np.isnan(picked), np.nan, results.test))
    return replace(afresh, results=results, seconds=seconds)


def depends_on(arm: Arm, opponent: Arm) -> Hashable:
    """All that `tune` takes from the opponent. Opponents with equal values here give the arm the same scores."""
    return tuple(shared_ranges(arm, opponent)), tuple(shared_lists(arm, opponent)), tuple(equal_lists(arm, opponent))
