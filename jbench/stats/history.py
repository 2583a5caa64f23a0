"""Which steps of a chain of versions are real: one error rate for all, and more seeds only where they may decide."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from jbench.stats import flips
from jbench.stats.comparison import penalised, std
from jbench.stats.permutation import rounding
from jbench.stats.verdicts import ALPHA, LOOKS, PRACTICAL, verdict_of

# At each look of `LOOKS`, a step whose own t test has a larger p than this gets no more seeds.
FUTILE = {8: 0.3, 16: 0.1, 32: 0.03}

# Gives these versions' scores on the first n seeds, with NaN where a run has none. None says that no more can be had.
Scores = Callable[[Sequence[int], int], Mapping[int, NDArray[Any]] | None]


@dataclass(frozen=True)
class Step:
    """From one version to the next.

    Attributes:
        practical_verdict: "helps", "inconclusive" or "harms".
        p_value: Corrected for the other steps and for the looks, so that a step is real where it is below 0.05.
        before: The older version's score on each seed, with the worst of both versions where it has none.
        after: The newer version's.
        cut_short: Whether it would have had more seeds, if more could have been had.
    """

    practical_verdict: str | None
    p_value: float
    before: NDArray[Any]
    after: NDArray[Any]
    cut_short: bool = False


def judge_steps(
    scores_of: Scores,
    versions: int,
    lower_is_better: bool,
    looks: Mapping[int, float] = LOOKS,
    futile: Mapping[int, float] = FUTILE,
) -> dict[int, Step]:
    """Test each version against the one before it, look by look.

    At a look, the open steps share its threshold by max-T. A step that was given up still counts against the others,
    by Bonferroni's bound: they stayed open for being the luckiest, and max-T over them alone would not know that.

    Args:
        scores_of: Trains or looks up the versions, which are numbered from 0.
        versions: How many there are.
        lower_is_better: The score's direction.
        looks: The numbers of seeds, each with its threshold. The thresholds sum to the error rate.
        futile: For a number of seeds, the p above which a step is given up.

    Returns:
        The step that leads to each version. It is empty if not even the first look could be had.

    Examples:
        >>> noise = np.random.default_rng(0).normal(0, 0.01, (4, 64))
        >>> scores = np.array([[1.0], [1.0], [0.9], [0.9]]) + noise
        >>> steps = judge_steps(lambda versions, n: {i: scores[i, :n] for i in versions}, 4, lower_is_better=True)
        >>> [step.practical_verdict for step in steps.values()]
        ['inconclusive', 'helps', 'inconclusive']
    """
    steps: dict[int, Step] = {}
    open_steps, given_up = list(range(1, versions)), 0
    for n, alpha in looks.items():
        scores = scores_of(sorted({*open_steps, *(i - 1 for i in open_steps)}), n) if open_steps else None
        if scores is None:
            break
        pairs = [penalised([scores[i - 1], scores[i]], None, lower_is_better) for i in open_steps]
        before, after = np.array(pairs, float).transpose(1, 0, 2)
        gains = before - after if lower_is_better else after - before
        slack = np.array([rounding(float, np.abs(a) + np.abs(b), b - a) for a, b in pairs])
        shared = flips.step_down(gains, slack)
        still_open, newly_given_up = [], 0
        for row, i in enumerate(open_steps):
            p_value = shared[row]
            if given_up and p_value < alpha / ALPHA:
                p_value += given_up * flips.step_down(gains[[row]], slack[[row]])[0]
            verdict = PRACTICAL[verdict_of(p_value, float(gains[row].mean()), alpha)]
            # A step that changes no score could never be called real, and costs the others nothing.
            undecided = verdict == "inconclusive" and gains[row].any() and n < max(looks)
            goes_on = bool(undecided and _t_test(gains[row]) <= futile.get(n, 1.0))
            steps[i] = Step(verdict, min(1.0, p_value * ALPHA / alpha), before[row], after[row], goes_on)
            if goes_on:
                still_open.append(i)
            elif undecided:
                newly_given_up += 1
        open_steps, given_up = still_open, given_up + newly_given_up
    return steps


def _t_test(gains: NDArray[Any]) -> float:
    error = std(gains) / math.sqrt(len(gains))
    return float(2 * stdtr(len(gains) - 1, -abs(gains.mean()) / error)) if error else 0.0
