"""How an arm gets one score for each seed: by a study of the seed's own, or by the classic grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.axes import RATE_NAMES, Setting
from jbench.pilot import SPACING, Tried, Tuning, rank
from jbench.specs import Arm
from jbench.sweeps import Runner, sweep

TRIALS = 5
SURVEY = 21
_SURVEY_DECADES = 3.5
CLASSIC_GRID = (1e-3, 3e-3, 1e-2)
Round = Callable[[Setting, int], list[Setting]]  # A seed's trials around a centre.


@dataclass(frozen=True)
class Studied:
    """An arm's pick for each seed, with its scores. A diverged pick's test score is NaN."""

    arm: Arm
    tuning: Tuning
    seeds: list[int]
    picks: list[Setting]
    validation: NDArray[Any]
    test: NDArray[Any]
    curves: NDArray[Any]
    trials: int
    diverged_runs: int
    seconds: float

    @property
    def runs(self) -> list[tuple[Setting, int]]:
        return list(zip(self.picks, self.seeds, strict=True))

    def then(self, more: "Studied") -> "Studied":
        """These seeds, followed by more from the same pilot."""
        arrays = {
            name: np.concatenate([vars(self)[name], vars(more)[name]]) for name in ("validation", "test", "curves")
        }
        sums = {name: vars(self)[name] + vars(more)[name] for name in ("seeds", "picks", "diverged_runs", "seconds")}
        return replace(self, **dict[str, Any](arrays | sums))


def shared_ranges(arm: Arm, opponent: Arm) -> list[str]:
    """The ranges that both arms tune, the rate first. Without any, the arm's rate or its first range."""
    own, theirs = ({"lr" if name in RATE_NAMES else name: name for name in each.ranges} for each in (arm, opponent))
    common = sorted(own.keys() & {*theirs, "lr"}, key=lambda name: (name != "lr", name))
    return [own[name] for name in common] or list(arm.ranges)[:1]


def rounds(arm: Arm, shared: Sequence[str]) -> list[Round]:
    """A study is one comb. With several shared ranges it is a survey, a comb along each, and the first one again."""
    if len(shared) < 2:
        return [partial(comb, arm, shared)]
    combs = (partial(comb, arm, shared, turn=turn) for turn in range(len(shared) + 1))
    return [partial(survey, arm, shared), *combs]


def comb(arm: Arm, shared: Sequence[str], centre: Setting, seed: int, turn: int = 0) -> list[Setting]:
    """A seed's trials along one of the `shared` ranges, moved by a shift that is drawn from the seed.

    A fixed grid would land nearer the optimum for one arm than for the other. A range that only this arm has varies
    too, but within one spacing: it may be the learning rate in disguise, and would scatter the trials along that.
    """
    if not shared:
        return [centre]
    along = turn % len(shared)
    # Scores change more slowly along other ranges than along the rate.
    spacings = {shared[along]: 2 * SPACING if along else SPACING}
    spacings |= {name: SPACING / TRIALS for name in arm.ranges if name not in shared}
    shifts = np.random.SeedSequence([seed, turn]).generate_state(len(spacings)) / 2**32
    trials = [dict(centre) for _ in range(TRIALS)]
    for position, ((name, spacing), shift) in enumerate(zip(spacings.items(), shifts.tolist(), strict=True)):
        for i, trial in enumerate(trials):
            tooth = (i * (position % (TRIALS - 1) + 1) + position // (TRIALS - 1)) % TRIALS  # A Latin hypercube.
            trial[name] = arm.ranges[name].clip(centre[name] * 10 ** (spacing * (tooth + shift - TRIALS / 2)))
    return trials


def survey(arm: Arm, shared: Sequence[str], centre: Setting, seed: int) -> list[Setting]:
    """A wide quasi-random set along the shared ranges, shifted by the seed, in which it finds a centre of its own.

    In several dimensions the pilot can leave two arms in different valleys. All seeds would share that error, and the
    test would take it for an effect.
    """
    shifts = np.random.SeedSequence(seed, spawn_key=[0]).generate_state(len(shared)) / 2**32
    strides = np.array([(1 + 5**0.5) / 2, 1 / SURVEY, *np.sqrt([2, 3, 7, 11]) + 0.5])[: len(shared)]
    offsets = _SURVEY_DECADES * ((np.arange(SURVEY)[:, None] * strides + shifts) % 1 - 0.5)
    return [
        centre
        | {name: arm.ranges[name].clip(centre[name] * 10**offset) for name, offset in zip(shared, row, strict=True)}
        for row in offsets.tolist()
    ]


def study(runner: Runner, arm: Arm, tuning: Tuning, seeds: Sequence[int], shared: Sequence[str]) -> Studied:
    """In each round a seed picks by its own validation score, and the next round is laid around that pick."""
    start = tuning.centre | {name: knee for name, knee in tuning.knees.items() if name in shared[1:]}
    picks, trained = [start] * len(seeds), []
    for lay_out in rounds(arm, shared):
        trials = list(map(lay_out, picks, seeds))
        scores = runner.train(arm, [(trial, seed) for seed, own in zip(seeds, trials, strict=True) for trial in own])
        losses = scores.validation.reshape(len(seeds), -1) * (1 if runner.track.lower_is_better else -1)
        best = np.where(np.isnan(losses), np.inf, losses).argmin(1)
        picks = [own[i] for own, i in zip(trials, best, strict=True)]
        trained.append(scores)
    rows = np.arange(len(seeds)) * losses.shape[1] + best
    validation = scores.validation[rows]
    return Studied(
        arm,
        tuning,
        list(seeds),
        picks,
        validation,
        np.where(np.isnan(validation), np.nan, scores.test[rows]),
        scores.train_curve[rows],
        sum(len(each.validation) for each in trained) // len(seeds),
        sum(int(np.isnan(each.validation).sum()) for each in trained),
        sum(float(each.seconds.sum()) for each in trained),
    )


def classic_grid(arm: Arm) -> list[Setting]:
    axes = {name: CLASSIC_GRID if name in arm.ranges else arm.choices[name].values for name in arm.space}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def classic(runner: Runner, arm: Arm, seeds: Sequence[int], choosing: int) -> Studied:
    """One setting for all seeds, chosen by the test scores of the first `choosing` of them. This is biased."""
    grid, sign = classic_grid(arm), 1 if runner.track.lower_is_better else -1
    tried = sweep(runner, arm, grid, seeds[:choosing])
    best = min(range(len(grid)), key=lambda i: rank(sign * tried.test[i]))
    parts = [(tried, best), *([(sweep(runner, arm, [grid[best]], seeds[choosing:]), 0)] if seeds[choosing:] else [])]
    validation, test, curves = (np.concatenate([scores[field][row] for scores, row in parts]) for field in range(3))
    return Studied(
        arm,
        Tuning(grid[best], list(map(Tried, grid, tried.test))),
        list(seeds),
        [grid[best]] * len(seeds),
        validation,
        test,
        curves,
        len(grid),
        sum(int(np.isnan(scores.test).sum()) for scores, _ in parts),
        sum(float(scores.seconds.sum()) for scores, _ in parts),
    )
