"""What else than the idea may lie behind a verdict: crashes, longer training, or stored runs that have drifted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import Serious, Voiding
from jbench.execution.evaluator import Evaluator
from jbench.experiment.outcomes import GridOutcome, Outcome, cell_of
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.stats.overall import judge_grid

_NEAR = 2.0  # A crash within this factor of the chosen setting may hide a better one.
_MORE_STEPS, _MORE_TIME = 1.25, 2.0
_TIMER_NOISE = 0.1  # Seconds.
_SIDES = {"helps": ("idea", "baseline"), "harms": ("baseline", "idea")}  # The winner and the loser.


def add_to(result: GridOutcome) -> None:
    """Give each outcome its warnings."""
    for overall in result.verdict.overall:
        own = [each for each in result.outcomes if each.entry.idea.name == overall.idea and not each.invalid]
        if overall.practical_verdict in _SIDES:
            _of_crashes(own, overall.practical_verdict)
    for outcome in result.outcomes:
        verdict = outcome.comparison.practical_verdict or ""
        if len(result.outcomes) > 1 and verdict in _SIDES:
            _of_crashes([outcome], verdict)
        outcome.warnings += [*_of_length(outcome), *_of_reuse(outcome)]


def struck(evaluator: Evaluator, loser: Studied, winner: Studied) -> NDArray[np.bool_]:
    """The seeds on which crashes cost the loser more than they cost the winner."""
    n = min(len(loser.seeds), len(winner.seeds))
    return _crashes_by_seed(evaluator, loser)[:n] > _crashes_by_seed(evaluator, winner)[:n]


def longer(evaluator: Evaluator, studied: Studied, other: Studied) -> str | None:
    """How much longer an arm trains than the other, where that is much. FLOPs say it for what jbench trains itself."""
    own, theirs = (evaluator.arm_facts(each.arm, each.picks[0]) for each in (studied, other))
    if own.flops is not None:
        return None
    if own.steps and theirs.steps and own.steps >= _MORE_STEPS * theirs.steps:
        return f"trains for {own.steps / theirs.steps:.2g} times as many steps ({own.steps:,} against {theirs.steps:,})"
    slow, quick = (each.results.seconds[np.isfinite(each.results.test)] for each in (studied, other))
    if not (len(slow) and quick.any()):
        return None
    # The machine's load slows some runs, so the quick ones of each arm are compared.
    took, usual = np.quantile(slow, 0.25), np.quantile(quick, 0.25)
    if usual and took >= max(_MORE_TIME * usual, usual + _TIMER_NOISE):
        return f"takes {took / usual:.2g} times as long a run ({took:.3g} s against {usual:.3g} s)"
    return None


def rests_on_crashes(name: str, seeds: NDArray[np.bool_]) -> Voiding:
    return Voiding(
        f"The verdict rests on the crashes of {name}. They cost it {seeds.sum()} of {len(seeds)} seeds, and the other "
        "seeds do not show it. Mend the crash. A script that diverges should give NaN as its score, and end well."
    )


def _of_crashes(outcomes: Sequence[Outcome], verdict: str) -> None:
    """Judge these outcomes of one idea again, without the seeds on which the loser crashed."""
    winner, loser = _SIDES[verdict]
    lost = {each: struck(each.entry.evaluator, each.arms[loser], each.arms[winner]) for each in outcomes}
    if not any(seeds.any() for seeds in lost.values()):
        return
    cells = []
    for outcome, seeds in lost.items():
        cell, kept = cell_of(outcome), np.flatnonzero(~seeds)
        if len(kept) > 1:
            labels = [outcome.seeds[i] for i in kept]
            cells.append(replace(cell, baseline=cell.baseline[kept], idea=cell.idea[kept], seeds=labels))
    if cells and judge_grid({"": cells}).overall[0].practical_verdict == verdict:
        return
    for outcome, seeds in lost.items():
        if seeds.any():
            outcome.warnings.append(rests_on_crashes(outcome.arms[loser].arm.name, seeds))


def _crashes_by_seed(evaluator: Evaluator, studied: Studied) -> NDArray[Any]:
    """A crash among settings that work costs its seed. One that walls off a choice or the best values costs all seeds.

    One far beyond the chosen setting costs nothing: that is how many scripts end at too high a rate.
    """
    arm, (crashed, finished) = studied.arm, evaluator.crashes(studied.arm)
    by_seed, walled = Counter[int](), False
    for setting, seed in crashed:
        alike = [other for other, _ in finished if _same_choices(arm, setting, other)]
        if alike and all(min(values) <= setting[name] <= max(values) for name, values in _ranges(arm, alike)):
            by_seed[seed] += 1
        elif not alike or all(1 / _NEAR < setting[name] / studied.typical[name] < _NEAR for name in arm.ranges):
            walled = True
    with_result = {seed for _, seed in finished}
    by_seed.update({seed for _, seed in crashed} - with_result - set(by_seed))
    seeds = [{seed, seed + studied.seed_offset} for seed in studied.seeds]
    return np.array([sum(by_seed[seed] for seed in each) for each in seeds]) + walled


def _same_choices(arm: Arm, setting: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(setting[name] is other[name] or setting[name] == other[name] for name in arm.choices)


def _ranges(arm: Arm, settings: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, list[float]]]:
    return ((name, [setting[name] for setting in settings]) for name in arm.ranges)


def _of_length(outcome: Outcome) -> Iterator[str]:
    for verdict, (role, other) in _SIDES.items():
        if how := longer(outcome.entry.evaluator, outcome.arms[role], outcome.arms[other]):
            if outcome.comparison.practical_verdict == verdict:
                yield Serious(f"The {role} {how}, so its lead may come from longer training alone.")
            else:
                yield f"The {role} {how}."


def _of_reuse(outcome: Outcome) -> Iterator[str]:
    if outcome.comparison.practical_verdict in _SIDES:
        arms = [studied.arm for studied in outcome.arms.values()]
        yield from of_reuse(
            outcome.entry.evaluator, arms, outcome.comparison.idea_mean - outcome.comparison.baseline_mean
        )


def of_reuse(evaluator: Evaluator, arms: Sequence[Arm], difference: float) -> Iterator[str]:
    """A script that never repeats may have drifted since its runs were stored, as with the load of the machine."""
    if any(each.arm in arms and each.unseen > abs(difference) for each in evaluator.rechecks):
        yield Serious(
            "The difference is smaller than a drift of the stored runs that their check would miss. "
            "If the data, the packages or the machine may have changed, pass --no-cache."
        )
