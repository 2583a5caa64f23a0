"""The `studies` protocol: a pilot centres the ranges, and each seed searches around that centre."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from jbench.execution.evaluator import Evaluator, Results
from jbench.experiment.pilot import SPACING, Tuning, pilot
from jbench.experiment.protocol import Protocol, Search
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting

TRIALS = 5
_SCATTERED = 21
_SCATTER_DECADES = 3.5
Round = Callable[[Setting, int], list[Setting]]  # A seed's trials around a centre.


class Studies(Protocol):
    seeds, pilot_seeds = 16, 4
    method = (
        "A pilot on 4 further seeds picked among listed values and centred each range, widening it where needed. "
        "Each seed then searched from that centre, on a grid moved by a random shift that all arms shared, and chose "
        "by its own validation score. No choice used a test score."
    )

    def tune(self, evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
        arm, seeds, ranges = search.arm, search.seeds, search.ranges
        if so_far:
            return so_far.then(study(evaluator, arm, so_far.tuning, seeds[len(so_far.seeds) :], ranges))
        return study(evaluator, arm, pilot(evaluator, arm, search.pilot_seeds, ranges, search.lists), seeds, ranges)


def rounds(arm: Arm, shared: Sequence[str]) -> list[Round]:
    """A study is one sweep. With several shared ranges it is a scatter, a sweep of each, and of the first again."""
    if len(shared) < 2:
        return [partial(sweep, arm, shared)]
    sweeps = (partial(sweep, arm, shared, turn=turn) for turn in range(len(shared) + 1))
    return [partial(scatter, arm, shared), *sweeps]


def sweep(arm: Arm, shared: Sequence[str], centre: Setting, seed: int, turn: int = 0) -> list[Setting]:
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
            place = (i * (position % (TRIALS - 1) + 1) + position // (TRIALS - 1)) % TRIALS  # A Latin hypercube.
            trial[name] = arm.ranges[name].clip(centre[name] * 10 ** (spacing * (place + shift - TRIALS / 2)))
    return trials


def scatter(arm: Arm, shared: Sequence[str], centre: Setting, seed: int) -> list[Setting]:
    """A wide quasi-random set along the shared ranges, shifted by the seed, in which it finds a centre of its own.

    In several dimensions the pilot can leave two arms in different valleys. All seeds would share that error, and the
    test would take it for an effect.
    """
    shifts = np.random.SeedSequence(seed, spawn_key=[0]).generate_state(len(shared)) / 2**32
    strides = np.array([(1 + 5**0.5) / 2, 1 / _SCATTERED, *np.sqrt([2, 3, 7, 11]) + 0.5])[: len(shared)]
    offsets = _SCATTER_DECADES * ((np.arange(_SCATTERED)[:, None] * strides + shifts) % 1 - 0.5)
    return [
        centre
        | {name: arm.ranges[name].clip(centre[name] * 10**offset) for name, offset in zip(shared, row, strict=True)}
        for row in offsets.tolist()
    ]


def study(evaluator: Evaluator, arm: Arm, tuning: Tuning, seeds: Sequence[int], shared: Sequence[str]) -> Studied:
    """In each round a seed picks by its own validation score, and the next round is laid around that pick.

    A seed searches from each of the pilot's starts, and takes the best of what they end with.
    """
    searches = list(product(seeds, tuning.starts))
    picks, trained, tried = [start for _, start in searches], [], []
    for lay_out in rounds(arm, shared):
        trials = [lay_out(pick, seed) for pick, (seed, _) in zip(picks, searches, strict=True)]
        runs = [(trial, seed) for (seed, _), own in zip(searches, trials, strict=True) for trial in own]
        results = evaluator.evaluate(arm, runs)
        losses = np.where(np.isnan(results.validation), np.inf, evaluator.losses(results.validation))
        picks = [own[i] for own, i in zip(trials, losses.reshape(len(searches), -1).argmin(1), strict=True)]
        trained.append(results)
        tried += runs
    by_seed = losses.reshape(len(seeds), -1)
    rows = np.arange(len(seeds)) * by_seed.shape[1] + by_seed.argmin(1)
    picked = results[rows]
    every = Results.concatenate(trained)
    return Studied(
        arm=arm,
        tuning=tuning,
        seeds=list(seeds),
        picks=[runs[row][0] for row in rows],
        results=replace(picked, test=np.where(np.isnan(picked.validation), np.nan, picked.test)),
        tried=[setting for setting, _ in tried],
        trials=len(every) // len(seeds),
        diverged_runs=int(np.isnan(every.validation).sum()),
        seconds=float(every.seconds.sum()),
        last_line=results.validation.reshape(-1, TRIALS)[rows // TRIALS] if shared else None,
    )
