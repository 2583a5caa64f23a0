"""The `independent` protocol: the core's search for each seed, with a round of all seeds as one batch of runs."""

import functools
import inspect
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.core import search as core
from jbench.errors import Serious
from jbench.execution.evaluator import Evaluator, Results
from jbench.experiment.pilot import Tried, Tuning, idle_warning
from jbench.experiment.protocol import SPARE_SEEDS, Protocol, Search
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, describe_space

_SHOWN_SPACING = 0.5  # The report's sweep pools the trials that lie within this many decades.
_FAR_OUTSIDE = 0.75  # Up to this many decades past its range, the search still tries both sides of an optimum.


class Independent(Protocol):
    trials_differ = True
    method = (
        "Each seed ran a whole search of its own, by its own validation scores: three rounds of 7 trials along the "
        "first range, each finer and around the best of the one before, after joint rounds where an arm had further "
        "axes. Each arm moved each round by a random shift of its own, and the last round gave the score. There was no "
        "pilot, and no choice used a test score."
    )

    def tune(self, evaluator: Evaluator, search: Search, so_far: Studied | None) -> Studied:
        arm, seeds = search.arm, search.seeds[len(so_far.seeds) if so_far else 0 :]
        lengths = {name: len(axis.values) for name, axis in arm.choices.items()}
        layout = core.Search({**arm.ranges, **lengths}, shared=search.equal_lists)
        salt, rows = _salt(evaluator, search), np.arange(len(seeds))
        # NumPy never changes the stream of a SeedSequence.
        words = [
            np.random.SeedSequence([seed, salt]).generate_state(len(layout.rounds) * len(arm.space)) for seed in seeds
        ]
        shifts = np.reshape(words, (len(seeds), len(layout.rounds), len(arm.space))) / 2**32

        centres = np.tile(layout.start, (len(seeds), 1))
        tried, trained, sweep = list[Setting](), list[Results](), list[Tried]()
        for number, each in enumerate(layout.rounds):
            positions = layout.trials(each, centres, shifts[:, number])
            settings = [_setting(arm, layout.names, at) for own in positions.tolist() for at in own]
            own_seeds = np.repeat(seeds, len(each.points)) + SPARE_SEEDS * (number < layout.spare_rounds)
            results = evaluator.evaluate(arm, list(zip(settings, own_seeds.tolist(), strict=True)))
            validation = results.validation.reshape(len(seeds), -1)
            best = layout.best(each, positions, evaluator.losses(validation))
            centres = positions[rows, best]
            if number == 0 and layout.is_needed:
                sweep = _pooled(arm, layout, positions, validation)
            tried += settings
            trained.append(results)

        picks = rows * len(each.points) + best
        picked, every = results[picks], Results.concatenate(trained)
        centre = _setting(arm, layout.names, np.quantile(centres, 0.5, axis=0, method="nearest").tolist())
        studied = Studied(
            arm=arm,
            tuning=Tuning(centre, sweep, _warnings(arm, layout, centres, validation)),
            seeds=list(seeds),
            picks=[settings[row] for row in picks],
            results=replace(picked, test=np.where(np.isnan(picked.validation), np.nan, picked.test)),
            tried=tried,
            trials=len(every) // len(seeds),
            diverged_runs=int(np.isnan(every.validation).sum()),
            seconds=float(every.seconds.sum()),
            last_line=_last_line(positions, validation, best) if arm.ranges else None,
        )
        return so_far.then(studied) if so_far else studied


def _setting(arm: Arm, names: Sequence[str], position: Sequence[float]) -> Setting:
    """Four digits of a range's value are short to print, and the same on every machine."""
    at = dict(zip(names, position, strict=True))
    return {
        name: axis.clip(float(f"{10 ** at[name]:.4g}")) if isinstance(axis, core.Range) else axis.values[int(at[name])]
        for name, axis in arm.space.items()
    }


def _salt(evaluator: Evaluator, search: Search) -> int:
    """What makes an arm's shifts its own: its label, which no machine or version of JAX changes.

    An arm that trains as the baseline does takes the baseline's shifts, and ties with it. No other may share them.
    """
    own, theirs = _label(search.arm), _label(search.opponent)
    if search.is_baseline:
        return own
    is_same = repr(describe_space(search.arm.space)) == repr(describe_space(search.opponent.space))
    if is_same and evaluator.fingerprint(search.arm) == evaluator.fingerprint(search.opponent):
        return theirs
    return own + (own == theirs)


def _label(arm: Arm) -> int:
    """A hash of an arm's name, its axes, and the plain values that its function was made with."""
    made_with: dict[str, Any] = {}
    if isinstance(arm.build, functools.partial):
        made_with = arm.build.keywords
    elif inspect.isfunction(arm.build):
        made_with = dict(inspect.getclosurevars(arm.build).nonlocals)
    plain = {name: value for name, value in made_with.items() if type(value) in (bool, int, float, str)}
    axes = {name: axis if isinstance(axis, core.Range) else len(axis.values) for name, axis in arm.space.items()}
    return zlib.crc32(repr((arm.name, sorted(axes.items()), sorted(plain.items()))).encode())


def _pooled(arm: Arm, layout: core.Search, positions: NDArray[Any], validation: NDArray[Any]) -> list[Tried]:
    """The first round's trials, pooled over the seeds by their choices and their place in the first range."""
    places = positions.reshape(validation.size, -1).copy()
    places[:, 1 : len(layout.ranges)] = layout.start[1 : len(layout.ranges)]
    if layout.ranges:
        spacing = min(_SHOWN_SPACING, np.ptp(places[:, 0]) / core.TRIALS)
        places[:, 0] = np.round(places[:, 0] / spacing) * spacing
    distinct, which = np.unique(places, axis=0, return_inverse=True)
    scores = validation.ravel()
    return [
        Tried(_setting(arm, layout.names, at), scores[which.ravel() == i]) for i, at in enumerate(distinct.tolist())
    ]


def _last_line(positions: NDArray[Any], validation: NDArray[Any], best: NDArray[Any]) -> NDArray[Any]:
    """Each seed's last scores along the first range, at the choices that it picked."""
    columns = (best // core.TRIALS * core.TRIALS)[:, None] + np.arange(core.TRIALS)
    order = np.take_along_axis(positions[..., 0], columns, 1).argsort(1)
    return np.take_along_axis(validation, np.take_along_axis(columns, order, 1), 1)


def _warnings(arm: Arm, layout: core.Search, picks: NDArray[Any], validation: NDArray[Any]) -> list[str]:
    if arm.ranges and np.isfinite(validation).all() and not np.ptp(validation, axis=1).any():
        return [idle_warning(layout.names[0])]
    warnings: list[str] = []
    middle = np.median(picks, axis=0)
    for name, axis, at, beyond in zip(layout.names, layout.ranges, middle, layout.beyond(middle), strict=False):
        where = f"the best {name}, about {10**at:.3g}, lies at or past an edge of {axis.low:g} to {axis.high:g}"
        if beyond > _FAR_OUTSIDE or (beyond > 0 and not axis.widen):
            warnings.append(Serious(f"{where}, so the optimum was not bracketed. Move that range"))
        elif beyond > 0:
            warnings.append(f"{where}. The search followed it there, and is fairest in a range around it")
    return warnings
