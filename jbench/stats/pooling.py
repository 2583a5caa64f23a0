"""One idea's conditions on one scale, and the tests of their weighted sum."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError
from jbench.stats import flips, shuffles
from jbench.stats.comparison import checked_arms, on_scale, round_zero, slack_of, std
from jbench.stats.permutation import Interval, test_and_intervals
from jbench.stats.terms import Contrast, Paired, Unpaired, by_seed, gain
from jbench.stats.verdicts import MIN_RUNS, MIN_SEEDS, verdict_of

NOISE_CAP = 2.0  # A condition counts in full until its noise, in percent, is this many times the median one's.
_NO_NOISE = 1e-6  # A share of the score. Anything less is rounding.


@dataclass(frozen=True)
class Cell:
    """One idea's scores in one condition, with the baseline's.

    Attributes:
        track: The track's name.
        at: The value of each `--over` name, such as `{"budget": 2}`.
        baseline: The baseline's finite scores.
        idea: The idea's, paired with them by position.
        lower_is_better: The score's direction.
        seeds: A label for each pair, by default its position. Cells that share a label may depend on each other.
        paired: False if the arms share no seeds. They may then differ in number, `seeds` is not used, and cells
            with the same numbers of runs may depend on each other by position.
        scale: "log" takes a difference of logarithms for the gain as a share of the baseline.
    """

    track: str
    at: dict[str, Any]
    baseline: NDArray[Any]
    idea: NDArray[Any]
    lower_is_better: bool
    seeds: Sequence[Any] | None = None
    paired: bool = True
    scale: str = "linear"


def label(track: str, at: Mapping[str, Any]) -> str:
    """A condition's name.

    Examples:
        >>> label("tabular", {}), label("tabular", {"budget": 2.0, "track.width": 64})
        ('tabular', 'tabular at budget=2, track.width=64')
    """
    values = [
        f"{name}={str(value).removesuffix('.0') if isinstance(value, float) else value}" for name, value in at.items()
    ]
    return f"{track} at {', '.join(values)}" if values else track


@dataclass(frozen=True)
class Condition:
    """A checked cell.

    Attributes:
        cell: The cell as given.
        term: Its scores, turned so that higher is better.
        level: The mean size of both arms' scores.
        noise: The spread of a difference, as a share of `level`. Like it, the same however the test swaps the arms.
        has_percent: False where the scores lie round zero.
    """

    cell: Cell
    term: Paired | Unpaired
    level: float
    noise: float
    has_percent: bool

    @property
    def name(self) -> str:
        return label(self.cell.track, self.cell.at)


def condition(cell: Cell) -> Condition:
    """Check a cell, and measure its scale."""
    name = label(cell.track, cell.at)
    baseline, idea, dtype = checked_arms(cell.baseline, cell.idea)
    both = np.concatenate([baseline, idea])
    level = float(np.abs(both).mean()) or 1.0
    sign = -1 if cell.lower_is_better else 1
    has_percent = not round_zero(baseline, idea)
    if not cell.paired:
        if min(len(baseline), len(idea)) < 2:
            raise JbenchError(f"An unpaired test needs 2 runs of each arm, and {name} has fewer. Leave it out.")
        # Distances from the median, so that a large effect does not pass for noise.
        noise = std(np.abs(both - np.median(both))) * np.sqrt(2) / level
        return Condition(cell, Unpaired(sign * baseline, sign * idea), level, noise, has_percent)
    seeds: list[Hashable] = list(range(len(idea)) if cell.seeds is None else cell.seeds)
    if not len(baseline) == len(idea) == len(seeds) == len(set(seeds)):
        raise JbenchError(
            f"{name} has {len(baseline)} and {len(idea)} scores for {len(set(seeds))} different seeds. Give each arm "
            "one score for each seed."
        )
    sizes = np.abs(baseline)
    if cell.scale == "log":
        baseline, idea, sizes, level = on_scale(baseline, "log"), on_scale(idea, "log"), np.ones(len(idea)), 1.0
    diffs = idea - baseline
    term = Paired(seeds, sign * diffs, slack_of(baseline, idea, dtype, cell.scale), sizes)
    return Condition(cell, term, level, std(np.abs(diffs)) / level, has_percent)


def weights(conditions: Sequence[Condition]) -> list[float]:
    """How much each condition's gain in percent counts: each track alike, but a very noisy condition less."""
    noises = [each.noise for each in conditions if each.noise > _NO_NOISE]
    cap = NOISE_CAP * median_low(noises) if noises else _NO_NOISE
    on_track = Counter(each.cell.track for each in conditions)
    return [cap / max(cap, each.noise) / on_track[each.cell.track] for each in conditions]


def pooled(conditions: Sequence[Condition]) -> Contrast:
    """The weighted sum of the conditions' gains, each as a share of its level."""
    if len(conditions) == 1:
        return [conditions[0].term]
    return [each.term.times(weight / each.level) for each, weight in zip(conditions, weights(conditions), strict=True)]


def by_track(conditions: Sequence[Condition]) -> Contrast:
    """One pair for each track: the signed rank of its mean gain, as a share of its level.

    Gains differ between tracks by orders of magnitude, and without ranks the largest would decide alone.
    """
    shares: dict[str, list[float]] = {}
    for each in conditions:
        slack = each.term.slack.mean() if isinstance(each.term, Paired) else 1e-15 * each.level
        share = each.term.gain / each.level if abs(each.term.gain) > slack else 0.0
        shares.setdefault(each.cell.track, []).append(share)
    gains = np.array([np.mean(each) for each in shares.values()])
    sizes, in_order = np.abs(gains), np.sort(np.abs(gains[gains != 0]))
    ranks = (np.searchsorted(in_order, sizes, "left") + np.searchsorted(in_order, sizes, "right") + 1) / 2
    return [Paired(list(shares), np.sign(gains) * ranks, 1e-12 * ranks, np.ones(len(gains)))]


def reachable(contrast: Contrast, alpha: float) -> bool:
    """Whether any scores on these seeds could give a p below `alpha`."""
    if all(isinstance(term, Paired) for term in contrast):
        return testable(contrast) and flips.smallest_p(len(_seeds(contrast))) < alpha
    return testable(contrast) and shuffles.smallest_p(contrast) < alpha


def testable(contrast: Contrast) -> bool:
    """Whether there are the seeds that any verdict needs."""
    runs = [min(len(term.baseline), len(term.idea)) for term in contrast if isinstance(term, Unpaired)]
    return len(_seeds(contrast)) >= MIN_SEEDS or max(runs, default=0) >= MIN_RUNS


def corrected(contrasts: Sequence[Contrast]) -> list[float]:
    """Two-sided p-values that share one error rate."""
    if not contrasts:
        return []
    if any(isinstance(term, Unpaired) for contrast in contrasts for term in contrast):
        return shuffles.step_down(contrasts)
    gains, slack, _ = by_seed(contrasts)
    return flips.step_down(gains, slack)


def verdicts(contrasts: Sequence[Contrast], alpha: float) -> list[tuple[str | None, float]]:
    """Each contrast's verdict and corrected p. One with too few seeds has no verdict, and costs the others nothing."""
    family = [i for i, contrast in enumerate(contrasts) if testable(contrast)]
    p_values = dict(zip(family, corrected([contrasts[i] for i in family]), strict=True))
    return [
        (verdict_of(p_values[i], gain(contrast), alpha), p_values[i])
        if i in p_values
        else (None, corrected([contrast])[0])
        for i, contrast in enumerate(contrasts)
    ]


def share_interval(contrast: Contrast, p_value: float, alpha: float) -> Interval:
    """The gains, as a share of the baseline in every condition, that the uncorrected test does not reject."""
    if any(isinstance(term, Unpaired) for term in contrast):
        return shuffles.interval(contrast, p_value, alpha, as_share=True)
    gains, slack, sizes = by_seed([contrast])[:, 0]
    return test_and_intervals(gains, slack, [sizes], alpha)[1][0]


def _seeds(contrast: Contrast) -> set[Hashable]:
    return {seed for term in contrast if isinstance(term, Paired) for seed in term.seeds}
