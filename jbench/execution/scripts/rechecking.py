"""Whether stored runs still hold, from training one of them again. No list of watched files is complete."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from jbench.execution.evaluator import Recheck
from jbench.execution.scripts.loaded import Loaded, ScriptRun, Stored
from jbench.execution.scripts.outcomes import Outcome
from jbench.spec.arm import Arm

REPEATS = 4  # The runs that measure how far a script is from repeating itself.
_ROUNDING = 1e-5  # A share of the score.
_FALSE_ALARMS = 0.05

# That many new runs of one setting and seed. The first ones are the same at every call.
Again = Callable[[int], list[Outcome]]
Finish = Callable[[Sequence[ScriptRun]], list[Outcome]]
Scores = list[list[float]]


class Rechecker:
    """Knows which eras of stored runs hold for each arm of one evaluator.

    Args:
        lower_is_better: The score's direction.
        findings: Gets what each check found.
    """

    def __init__(self, lower_is_better: bool, findings: list[Recheck]) -> None:
        self._lower_is_better, self._findings = lower_is_better, findings
        self._new_era = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"
        self._holds: dict[Arm, dict[str, bool]] = defaultdict(dict)
        self._trained_again: set[str] = set()

    def era_of(self, arm: Arm) -> str:
        """The era that the arm's new runs belong to."""
        return next((era for era, holds in list(self._holds[arm].items()) if holds), self._new_era)

    def holds(self, loaded: Loaded, era: str, stored: Sequence[Stored], finish: Finish) -> bool:
        """Whether these stored runs, of one arm and one era, may be reused."""
        arm = stored[0].run.arm
        if era in self._holds[arm]:
            return self._holds[arm][era]
        # A run that was trained again for a newer era serves this one for nothing.
        at_hand = [each for each in stored if each.outcome.scored and each.run.key in self._trained_again]
        run, outcome, _ = _telling(at_hand or stored, self._lower_is_better)
        self._trained_again.add(run.key)

        def again(n: int) -> list[Outcome]:
            return finish([run.twin(f"check{i + 1}", kept=False) for i in range(n)])

        found, repeats = _recheck(outcome, again, loaded.repeats.get((era, run.key)))
        if repeats:
            loaded.record_repeats(run, era, repeats)
        self._findings.append(replace(found, arm=arm))
        holds = found.finding != "changed"
        if outcome.scored or not holds:  # That a run fails as it did says little of those that did not.
            self._holds[arm][era] = holds
        return holds


def _telling(stored: Sequence[Stored], lower_is_better: bool) -> Stored:
    """The run to train again: the median seed at the best setting, since the verdict rests on such runs."""
    by_setting = defaultdict(list)
    for each in sorted((each for each in stored if each.outcome.scored), key=lambda each: each.outcome.scores):
        by_setting[repr(each.run.setting)].append(each)
    medians = [runs[len(runs) // 2] for runs in by_setting.values()]
    return (min if lower_is_better else max)(medians, key=lambda each: each.outcome.scores, default=stored[0])


def _recheck(stored: Outcome, again: Again, earlier: Scores | None) -> tuple[Recheck, Scores | None]:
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


def _within_noise(outcome: Outcome, repeats: Scores) -> Recheck | None:
    """Whether one run lies in the interval in which the repeats predict another."""
    n, mean = len(repeats), np.mean(repeats, 0)
    reach = stdtrit(n - 1, 1 - _FALSE_ALARMS / 2) * np.std(repeats, 0, ddof=1) * np.sqrt(1 + 1 / n)
    reach = np.maximum(reach, _ROUNDING * np.abs(mean))
    return Recheck("close", float(reach[1])) if (np.abs(outcome.scores - mean) <= reach).all() else None
