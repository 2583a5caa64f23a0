"""Placebos: arms that are the baseline in disguise, so that any verdict about them is false."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import optax
from jax import lax

from jbench.experiment.protocol import shared_ranges
from jbench.spec.arm import Arm, Recipe, arm
from jbench.spec.axes import RATE_NAMES, log_range
from jbench.training.evaluation_weights import averaged
from jbench.training.optimizers import adam

RESEEDED = "other random streams"
HIDDEN = "a second range hides the learning rate"
AVERAGED = "evaluation weights that change nothing"


@dataclass(frozen=True)
class Placebo:
    """One kind of placebo.

    Attributes:
        name: What the results call it.
        arms: From a factor to the baseline and its placebo.
        every: It runs in one of this many experiments.
        turn: The first experiment that it runs in.
    """

    name: str
    arms: Callable[[float], tuple[Arm, Arm]]
    every: int = 1
    turn: int = 0

    def is_due(self, experiment: int) -> bool:
        return experiment % self.every == self.turn


@arm(lr=log_range(1e-4, 1e-1), factor=[1.0], gain=[1.0])
def disguised(model: Any, lr: float, factor: float, gain: float) -> Recipe:
    """Adam with its learning rate multiplied by constants: no idea at all."""
    return Recipe(model, optax.adam(lr * factor * gain))


@arm(lr=log_range(1e-4, 1e-1))
def reseeded(model: Any, lr: float) -> Recipe:
    """Adam from other initial weights, with other batch orders."""
    return Recipe(model, optax.adam(lr), reseed=1)


@arm(lr=log_range(1e-4, 1e-1), decay=log_range(1e-2, 10), factor=[1.0])
def decayed(model: Any, lr: float, decay: float, factor: float) -> Recipe:
    """AdamW with its weight decay multiplied by a constant."""
    return Recipe(model, optax.adamw(lr, weight_decay=decay * factor))


@arm(lr=log_range(1e-4, 1e-1), b1=[0.5, 0.7, 0.8, 0.9], factor=[1.0])
def momenta(model: Any, lr: float, b1: float, factor: float) -> Recipe:
    """Adam with a list of momenta, and its learning rate multiplied by a constant."""
    return Recipe(model, optax.adam(lr * factor, b1))


def placebos_of(baseline: Any, track_baseline: Arm | None = None) -> list[Placebo]:
    """The placebos that can be made of a baseline. The first runs in every experiment, and the others take turns.

    Args:
        baseline: The arm to disguise: Adam, any other recipe, or an arm that brings its own training.
        track_baseline: The track's own baseline, from which a JAX arm may inherit its optimizer.

    Examples:
        >>> import jbench as jb
        >>> [each.name for each in placebos_of(jb.adam)[:2]]
        ['learning rate in disguise', 'other random streams']
    """
    if baseline is adam:
        return _of_adam()
    # Multiplying a range that cannot widen would change which values the arm can reach, and that is an effect.
    ranges = [name for name in shared_ranges(baseline, baseline) if baseline.ranges[name].widen]
    found = [_scaling(baseline, track_baseline, name) for name in ranges[:2]]
    other_streams = _changed(baseline, track_baseline, _reseed) if baseline.has_recipe else baseline.reseeded()
    found.append(Placebo(RESEEDED, lambda factor: (baseline, other_streams)))
    if baseline.has_recipe:
        evaluated_apart = _changed(baseline, track_baseline, _average, next(iter(ranges), None))
        found.append(Placebo(AVERAGED, partial(_with_factor, baseline, evaluated_apart)))
    return [found[0], *(replace(each, every=4, turn=turn) for turn, each in enumerate(found[1:]))]


def _of_adam() -> list[Placebo]:
    hidden, evaluated_apart = disguised.over(gain=log_range(0.1, 10)), _changed(adam, None, _average, "lr")
    return [
        Placebo("learning rate in disguise", lambda factor: (adam, disguised.over(factor=[factor]))),
        Placebo(RESEEDED, lambda factor: (adam, reseeded), every=4, turn=0),
        Placebo(HIDDEN, lambda factor: (adam, hidden.over(factor=[factor])), every=4, turn=1),
        Placebo(AVERAGED, partial(_with_factor, adam, evaluated_apart), every=4, turn=3),
        # These two take several times the runs.
        Placebo("weight decay in disguise", lambda factor: (decayed, decayed.over(factor=[factor])), every=8, turn=2),
        Placebo("a list in both arms", lambda factor: (momenta, momenta.over(factor=[factor])), every=8, turn=6),
    ]


def _scaling(baseline: Any, track_baseline: Arm | None, axis: str) -> Placebo:
    name = f"{'learning rate' if axis in RATE_NAMES else axis} in disguise"
    if not baseline.has_recipe:
        return Placebo(name, lambda factor: (baseline, baseline.disguised(axis, factor)))
    return Placebo(name, partial(_with_factor, baseline, _changed(baseline, track_baseline, axis=axis)))


def _changed(
    baseline: Arm, track_baseline: Arm | None, change: Callable[[Recipe], Recipe] | None = None, axis: str | None = None
) -> Arm:
    """The baseline with its recipe changed, and one axis multiplied. The factor is traced, so all share one program."""
    ancestors = baseline.ancestors([track_baseline or adam, adam])

    def placebo(model: Any, steps: int, key: Any, placebo_factor: float, **setting: Any) -> Recipe:
        if axis:
            setting[axis] *= placebo_factor
        given: Mapping[str, Any] = {"steps": steps, "key": key}
        recipe = baseline.recipe(model, setting, given, ancestors, as_traced=partial(lax.full_like, 1.0))
        return change(recipe) if change else recipe

    return arm(**baseline.space, placebo_factor=[1.0])(placebo)


def _with_factor(baseline: Arm, placebo: Arm, factor: float) -> tuple[Arm, Arm]:
    return baseline, placebo.over(placebo_factor=[factor])


def _reseed(recipe: Recipe) -> Recipe:
    return replace(recipe, reseed=recipe.reseed + 1)


def _average(recipe: Recipe) -> Recipe:
    """An average with no memory is the latest weights, but is scored as evaluation weights are, BatchNorm and all."""
    return replace(recipe, optimizer=averaged(recipe.optimizer, 0))
