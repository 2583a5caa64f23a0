"""The `lean` protocol: one pilot seed, then three trials a seed around a centre that the earlier seeds have moved.

An error in the centre is shared by all seeds, and the paired test would take it for an effect. So the centre is
estimated again before each wave of seeds, and its error dies away. The spacing of the trials never adapts: the best of
three scores depends on their spacing, and two arms that each estimated it would differ for that reason alone.

The whole search is a function of the finished runs. More seeds replay it from the start, and train only what is new.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np

from jbench.execution.evaluator import Evaluator, Results
from jbench.experiment.bracketing import Bracketing
from jbench.experiment.contender import Contender
from jbench.experiment.ledger import Ledger, Position, Trial
from jbench.experiment.pilot import SPACING, Tried, Tuning, clearly_behind, noise_level
from jbench.experiment.protocol import Protocol, Search
from jbench.experiment.studied import Studied
from jbench.spec.arm import MAX_RANGES

TRIALS = 3
_FIRST_WAVE = 2
_OTHER_SPACING = 0.75  # decades between a seed's values of a shared range other than the first
_SPARE_PILOTS = 2  # evaluation seeds that stand in, one after the other, for a pilot seed that always diverges

# Where the values that score well have a larger standard deviation than this, in decades, the optimum is flat.
_FLAT = 0.28
_EARLY = 8  # Within this many seeds, runs are scarce.
_WIDE_SWEEPS = {2: 1, 4: 1, 8: 3}  # By the number of earlier seeds. Later waves have one for every second seed.
_WIDE_POINTS, _FEWEST_WIDE_POINTS = 6, 4
_WIDE_SPAN, _WIDEST = 4.8, 3.6  # A wide sweep spans this many of those standard deviations, up to this many decades.
_STEERING_RUNS = 15  # The most that the pilot and the early wide sweeps take together, so that 8 seeds cost 39 runs.

# Which of a seed's random shifts moves what. Range number i has the shift _RANGE_SHIFTS + i.
_TRIALS_SHIFT, _WIDE_SHIFT, _RANGE_SHIFTS = 0, 1, 2


@dataclass
class _Search:
    """One seed's search within one contender: where it stands, and the slopes that it has seen."""

    contender: Contender
    seed: int
    position: Position
    slopes: list[float]
    loss: float = math.inf

    def run(self, position: Position) -> Trial:
        return Trial(self.contender.combination, position, self.seed)


class Lean(Protocol):
    pilot_seeds, seeds_are_alike, trials_differ = 1, False, True
    method = (
        "A pilot on one further seed picked among listed values and bracketed each range, widening it where needed. "
        "Each seed then searched around a centre estimated from the validation scores of the pilot and of earlier "
        "seeds, on a grid moved by a random shift that all arms shared, and chose by its own validation score. No "
        "choice used a test score. Since later seeds depend on earlier ones, the test is calibrated by simulation and "
        "is not exact."
    )

    def tune(self, evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
        return _study(evaluator, search, so_far)


def _study(evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
    """Each seed's pick, which depends on no later seed. The pilot fixes the axes that the opponent does not tune."""
    arm, seeds, ranges = search.arm, search.seeds, search.ranges
    names = [*ranges, *(name for name in arm.ranges if name not in ranges)]
    ledger = Ledger(evaluator, arm, names, so_far.finished if so_far else None)
    contenders, warnings = _pilot(ledger, [*search.pilot_seeds, *seeds[:_SPARE_PILOTS]], len(ranges), search.lists)
    centre = ledger.setting(contenders[0].combination, contenders[0].centre)
    in_pilot = len(so_far.tuning.tried) if so_far else len(ledger.finished.rows)
    lines: list[list[Trial]] = []
    for wave in _waves(len(seeds)):
        if lines and ranges:
            contenders = _still_contending(contenders)
            _sweep_where_flat(ledger, contenders, seeds[: wave.start])
        lines += _last_lines(ledger, contenders, seeds[wave], len(ranges))

    picks = [line[_best(losses)] for line, losses in zip(lines, ledger.losses(lines), strict=True)]
    rows, settings, parts = ledger.finished
    every = Results.concatenate(parts)
    picked = every[[rows[pick] for pick in picks]]
    tried = list(map(Tried, settings[:in_pilot], every.validation[:in_pilot, None]))
    return Studied(
        arm=arm,
        tuning=Tuning(centre, tried, warnings, float(every.seconds[:in_pilot].sum()), spread=contenders[0].spread),
        seeds=list(seeds),
        picks=[settings[rows[pick]] for pick in picks],
        results=replace(picked, test=np.where(np.isnan(picked.validation), np.nan, picked.test)),
        tried=settings[in_pilot:],
        trials=len(contenders) * trials(len(ranges)),
        diverged_runs=int(np.isnan(every.validation[in_pilot:]).sum()),
        seconds=float(every.seconds[in_pilot:].sum()),
        last_line=every.validation[[[rows[run] for run in line] for line in lines]] if ranges else None,
        finished=ledger.finished,
    )


def trials(shared_ranges: int) -> int:
    """The runs that a seed spends on one combination of choices."""
    return TRIALS + (shared_ranges - 1) * TRIALS**2 if shared_ranges else 1


def _pilot(
    ledger: Ledger, seeds: Sequence[int], shared_ranges: int, lists: Sequence[str]
) -> tuple[list[Contender], list[str]]:
    """The contenders, the best first, and the pilot's warnings."""
    if set(ledger.arm.tuned) <= set(lists):  # The seeds try everything, which leaves a pilot nothing to do.
        return [Contender(combination) for combination in range(len(ledger.combinations))], []
    for seed in seeds:
        pilot = Bracketing(ledger, seed, shared_ranges, lists)
        if not pilot.diverged:
            break
    return pilot.contenders(), pilot.warnings


def _waves(n: int) -> Iterator[slice]:
    """Waves of 2, 2, 4, 8... seeds."""
    start = 0
    while start < n:
        stop = max(2 * start, _FIRST_WAVE)
        yield slice(start, stop)
        start = stop


def _still_contending(contenders: list[Contender]) -> list[Contender]:
    if len(contenders) == 1:
        return contenders
    losses = np.array([each.losses for each in contenders])
    leader = contenders[int(np.bincount(losses.argmin(0)).argmax())]
    behind = clearly_behind(losses, noise_level(leader.margins))
    return [each for each, out in zip(contenders, behind, strict=True) if each is leader or not out]


def _sweep_where_flat(ledger: Ledger, contenders: list[Contender], earlier: Sequence[int]) -> None:
    """On a flat optimum three close trials say little, so find its centre by wide sweeps. No seed picks from these."""
    is_early = len(earlier) < _EARLY
    count = _WIDE_SWEEPS.get(len(earlier), len(earlier) // 2)
    planned: list[tuple[Contender, list[Trial]]] = []
    for contender in contenders:
        spent = sum(map(len, contender.sweeps))
        points = min(_WIDE_POINTS, _STEERING_RUNS - spent) if is_early else _WIDE_POINTS
        if contender.spread <= _FLAT or points < _FEWEST_WIDE_POINTS:
            continue
        spacing = min(_WIDE_SPAN * contender.spread, _WIDEST) / points
        for seed in earlier[len(earlier) - count :]:
            line = _line(ledger, contender.centre, points, spacing, _shifts(seed)[_WIDE_SHIFT])
            planned.append((contender, [Trial(contender.combination, position, seed) for position in line]))
    for (contender, runs), losses in zip(planned, ledger.losses([runs for _, runs in planned]), strict=True):
        contender.sweeps.append({run.position: loss for run, loss in zip(runs, losses, strict=True)})
    for contender in dict.fromkeys(contender for contender, _ in planned):
        contender.estimate()


def _last_lines(
    ledger: Ledger, contenders: list[Contender], seeds: Sequence[int], shared_ranges: int
) -> list[list[Trial]]:
    """One wave: each seed searches within each contender, and gets the last trials of the one that won."""
    searches = [_Search(each, seed, each.centre, list(each.slope)) for seed, each in product(seeds, contenders)]
    for index in range(1, shared_ranges):
        _search_other_range(ledger, searches, index)
    # The score comes from trials of their own, so that it gains nothing from how many values above were nearly tied.
    lines = [_line(ledger, each.position, TRIALS, SPACING, _shifts(each.seed)[_TRIALS_SHIFT]) for each in searches]
    found = ledger.losses([list(map(each.run, line)) for each, line in zip(searches, lines, strict=True)])
    for search, line, losses in zip(searches, lines, found, strict=True):
        search.position, search.loss = line[_best(losses)], min(losses)
        search.contender.record(search.position, losses, search.slopes)
    for contender in contenders:
        contender.estimate()
    by_seed = (range(at, at + len(contenders)) for at in range(0, len(searches), len(contenders)))
    winners = [min(own, key=lambda i: searches[i].loss) for own in by_seed]
    return [list(map(searches[i].run, lines[i])) for i in winners]


def _search_other_range(ledger: Ledger, searches: list[_Search], index: int) -> None:
    """Move each search to the best of three values of this range, each tried at three values of the first range.

    The three lines follow the valley in which the first range stays at its best.
    """
    lines, runs = [], []
    for search in searches:
        shifts = _shifts(search.seed)
        for offset in _offsets(TRIALS, _OTHER_SPACING, shifts[_RANGE_SHIFTS + index]):
            middle = list(search.position)
            middle[index] = ledger.clip(index, middle[index] + offset)
            middle[0] += search.slopes[index - 1] * (middle[index] - search.position[index])
            lines.append(_line(ledger, tuple(middle), TRIALS, SPACING, shifts[_RANGE_SHIFTS]))
            runs.append(list(map(search.run, lines[-1])))
    best = [(min(losses), line[_best(losses)]) for line, losses in zip(lines, ledger.losses(runs), strict=True)]
    for number, search in enumerate(searches):
        losses, positions = zip(*best[TRIALS * number : TRIALS * (number + 1)], strict=True)
        search.position = positions[_best(losses)]
        low, high = positions[0], positions[-1]
        if math.isfinite(losses[0] + losses[-1]) and high[index] - low[index] > _OTHER_SPACING / 2:
            search.slopes[index - 1] = (high[0] - low[0]) / (high[index] - low[index])


def _line(ledger: Ledger, middle: Position, points: int, spacing: float, shift: float) -> list[Position]:
    """Evenly spaced positions along the first range. An arm without a range has only one position."""
    if not middle:
        return [middle]
    first, others = middle[0], middle[1:]
    return [(ledger.clip(0, first + offset), *others) for offset in _offsets(points, spacing, shift)]


def _offsets(points: int, spacing: float, shift: float) -> list[float]:
    """A fixed grid would land nearer the optimum for one arm than for the other, so each seed shifts its own."""
    return [spacing * (point + shift - points / 2) for point in range(points)]


def _best(losses: Sequence[float]) -> int:
    """A tie goes to the middle trial, so that the centre does not drift. Where all diverged, the lowest value wins."""
    lowest, middle = min(losses), len(losses) // 2
    return middle if losses[middle] == lowest and math.isfinite(lowest) else losses.index(lowest)


@lru_cache(maxsize=1024)
def _shifts(seed: int) -> list[float]:
    """Uniform numbers that depend on the seed alone, and so are the same for all arms."""
    return [word / 2**32 for word in np.random.SeedSequence(seed).generate_state(_RANGE_SHIFTS + MAX_RANGES).tolist()]
