"""Whether stored runs still hold, from training one of them again. No list of watched files is complete."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import stdtrit

from jbench.execution.evaluator import Recheck
from jbench.execution.scripts.loaded import Stored
from jbench.execution.scripts.outcomes import Outcome

REPEATS = 4  # The runs that measure how far a script is from repeating itself.
_ROUNDING = 1e-5  # A share of the score.
_FALSE_ALARMS = 0.05

# That many new runs of one setting and seed. The first ones are the same at every call.
Again = Callable[[int], list[Outcome]]
Scores = list[list[float]]


def telling(stored: Sequence[Stored], lower_is_better: bool) -> Stored:
    """The run to train again: the median seed at the best setting, since the verdict rests on such runs."""
    by_setting = defaultdict(list)
    for each in sorted((each for each in stored if each.outcome.scored), key=lambda each: each.outcome.scores):
        by_setting[repr(each.run.setting)].append(each)
    medians = [runs[len(runs) // 2] for runs in by_setting.values()]
    return (min if lower_is_better else max)(medians, key=lambda each: each.outcome.scores, default=stored[0])


def recheck(stored: Outcome, again: Again, earlier: Scores | None) -> tuple[Recheck, Scores | None]:
    """Hold a stored run against new ones.

    Args:
        stored: How the run ended when it was stored.
        again: Trains it again.
        earlier: The scores of its repeats, if an earlier check needed those.

    Returns:
        What was found, and the scores of the repeats that are worth storing.
    """
    (first,) = again(1)
    if first.is_like(stored):
        return Recheck("same"), None
    if not (first.scored and stored.scored):
        return Recheck("changed"), None
    if earlier and (found := _within_noise(first, earlier)):
        return found, None
    _, second = again(2)
    if second.is_like(first) or not second.scored:
        return Recheck("changed"), None
    if np.allclose([first.scores, second.scores], stored.scores, _ROUNDING, 0):
        return Recheck("close", _ROUNDING * abs(stored.scores[1])), [each.scores for each in (stored, first, second)]
    repeats = [each.scores for each in again(REPEATS) if each.scored]
    if found := _within_noise(stored, repeats):
        return found, [stored.scores, *repeats]
    return Recheck("changed"), None


def jitter(again: Again) -> float:
    """The standard deviation of the test score between runs of one setting and seed."""
    first, second = again(2)
    if first.is_like(second):
        return 0.0
    scores = [each.scores[1] for each in again(REPEATS) if each.scored]
    return statistics.stdev(scores) if scores[1:] else 0.0


def _within_noise(outcome: Outcome, repeats: Scores) -> Recheck | None:
    """Whether one run lies in the interval in which the repeats predict another."""
    n, mean = len(repeats), np.mean(repeats, 0)
    reach = stdtrit(n - 1, 1 - _FALSE_ALARMS / 2) * np.std(repeats, 0, ddof=1) * np.sqrt(1 + 1 / n)
    reach = np.maximum(reach, _ROUNDING * np.abs(mean))
    return Recheck("close", float(reach[1])) if (np.abs(outcome.scores - mean) <= reach).all() else None
