"""Whether a script takes its seed or its budget, and then does nothing with it."""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from jbench.execution.scripts.outcomes import Outcome

SEEDS = 4  # Two seeds may well tie in an accuracy.
_ALIKE = 2e-4  # A share of the score. A GPU's jitter stays below it, and the effect of a seed rarely does.
_JITTERS = 4  # Runs that differ by no more than this many times the jitter differ by the jitter alone.


def are_alike(outcomes: Sequence[Outcome]) -> bool:
    """Whether the runs agree in their first digits. A training loss tells apart what an accuracy of 1 does not."""
    if not all(each.scored for each in outcomes):
        return False
    numbers = np.array([[*each.scores, np.nansum(each.result.get("train_curve", []))] for each in outcomes])
    return bool((np.ptp(numbers, axis=0) <= 2 * _ALIKE * np.abs(numbers).max(axis=0)).all())


def ignores_seed(on_seeds: Callable[[int], list[Outcome]], jitter: Callable[[], float]) -> bool:
    """`on_seeds` gives at least that many runs of one setting, each on another seed. Runs are asked for sparingly."""
    if not (are_alike(on_seeds(2)) and are_alike(outcomes := on_seeds(SEEDS))):
        return False
    if all(each.is_like(outcomes[0]) for each in outcomes):
        return True
    noise = jitter()
    return noise > 0 and statistics.stdev(each.scores[1] for each in outcomes) <= 3 * _JITTERS * noise


def ignores_budget(pairs: Sequence[tuple[Outcome, Outcome]], jitter: Callable[[], float]) -> bool:
    """Each pair has one setting and seed at the smallest budget and at the largest, and both of its runs scored."""
    if len(pairs) < 2:
        return False
    if all(short.scores == long.scores for short, long in pairs):
        return True
    takes_longer = statistics.median(long.seconds / (short.seconds or math.inf) for short, long in pairs) > 1.25
    if takes_longer and not all(map(are_alike, pairs)):
        return False
    changes = [long.scores[1] - short.scores[1] for short, long in pairs]
    if abs(statistics.mean(changes)) > 4 * statistics.stdev(changes) / math.sqrt(len(changes)):
        return False
    return math.sqrt(statistics.mean(change**2 for change in changes) / 2) <= _JITTERS * jitter()
