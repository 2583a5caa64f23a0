"""One seed's search, trained: a scan over its rounds, each a vmap over its trials."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbench.core.search import Search
from jbench.errors import JbenchError
from jbench.ranges import Range
from jbench.xla import jaxprs

if TYPE_CHECKING:  # Type checkers do not know that chex's is a dataclass.
    from dataclasses import dataclass
else:
    from chex import dataclass

Train = Callable[..., Any]
Space = Mapping[str, Any]
# What is folded into a seed's key. A small number would give a key that the function may split off itself.
SEARCH, FRESH, SPARE = 0x6A620000, 0x6A630000, 0x6A640000


class Run(NamedTuple):
    """What a training function returned. With one score, that is `validation`, and `test` is None."""

    validation: Array
    test: Array | None
    outputs: Any


@dataclass(frozen=True)
class Tuned:
    """One seed's pick.

    Attributes:
        setting: Its value on each axis.
        validation: The score that it was picked by.
        test: Its test score or, with one score, that of training it once more on a fresh seed. NaN if it diverged.
        outputs: All else that the run behind `test` returned.
        at_edge: Whether it lies at or past an end of a range. If many seeds' picks do, move that range.
    """

    setting: dict[str, Array]
    validation: Array
    test: Array
    outputs: Any
    at_edge: Array


def tune(
    train: Train, space: Space, key: Array, lower_is_better: bool = True, search_key: Array | None = None
) -> Tuned:
    """Search a space on one seed.

    Args:
        train: `train(key, **setting)` returns a dict with "validation", "test" and any outputs. Or it returns one
            score, as a number or under "score".
        space: For each axis, a `log_range` or a list of numbers. It may be empty.
        key: The seed's key, which every trial gets.
        lower_is_better: The direction of the scores.
        search_key: Shifts the trials. By default it follows from `key`. Give each arm of a comparison its own.

    Returns:
        The pick, as a pytree.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jbench import core
        >>> def train(key, lr):
        ...     return jnp.log10(lr / 0.02) ** 2
        >>> 0.016 < float(core.tune(train, {"lr": core.log_range(1e-4, 1)}, jax.random.key(0)).setting["lr"]) < 0.025
        True
    """
    tuner = Tuner(train, space, shared=space, lower_is_better=lower_is_better)
    search_key = jax.random.fold_in(key, SEARCH) if search_key is None else search_key
    return tuner.tune(key, search_key, retrains=tuner.search.is_needed and tuner.has_one_score(key))


def as_run(result: Any) -> Run:
    """A training function's result, checked. The same value as both scores is one score."""
    outputs = dict(result) if isinstance(result, Mapping) else {"score": result}
    names = ("validation", "test") if {"validation", "test"} <= outputs.keys() else ("score",)
    if names[0] not in outputs:
        raise JbenchError(
            'A training function returns a dict with "validation" and "test", or one score: a number, or a dict with '
            f'"score". This one returned the keys {list(outputs)}.'
        )
    scores = [outputs.pop(name) for name in names]
    for name, score in zip(names, scores, strict=True):
        if not (isinstance(score, Array | np.ndarray | np.number | int | float) and np.size(score) == 1):
            found = f"has the shape {score.shape}" if hasattr(score, "shape") else f"is a {type(score).__name__}"
            raise JbenchError(
                f"A run's {name} is one number, and this one {found}. Take its mean or its last value, and return the "
                "rest under other keys of a dict."
            )
    validation, test = (jnp.asarray(each, float).reshape(()) for each in (scores[0], scores[-1]))
    return Run(validation, None if scores[0] is scores[-1] else test, outputs)


class Tuner:
    """A training function with its search. `shared` names the lists that its opponent has too."""

    def __init__(self, train: Train, space: Space, shared: Collection[str], lower_is_better: bool) -> None:
        self._lists = {name: as_list(name, axis) for name, axis in space.items() if not isinstance(axis, Range)}
        self.search = Search({**space, **{name: len(each) for name, each in self._lists.items()}}, shared)
        self._sign = 1 if lower_is_better else -1
        self._start = self.search.start.astype(jnp.result_type(float))
        # Under `jit`, the user's code is traced once, however often it is called.
        self._train = jax.jit(lambda key, position: _of_arrays(as_run(train(key, **self._setting(position)))))

    def has_one_score(self, key: Array) -> bool:
        """Also where it computes the same thing twice, as both of its scores."""
        traced = self._train.trace(key, self._start)
        return traced.out_info.test is None or jaxprs.are_one_value(traced.jaxpr.jaxpr, *traced.jaxpr.jaxpr.outvars[:2])

    def uses_key(self, key: Array) -> bool:
        jaxpr = self._train.trace(key, self._start).jaxpr.jaxpr
        *_, of_key, _ = jaxpr.invars  # The tracers that the function closes over come first.
        return jaxprs.depends(jaxpr, [var is of_key for var in jaxpr.invars])[0]

    def tune(self, key: Array, search_key: Array, retrains: bool) -> Tuned:
        """With `retrains` the pick trains again on a fresh seed, so that it keeps none of the luck that won."""
        mesh, tune = jax.typeof(key).sharding.mesh, partial(self._tune, retrains=retrains)
        if not mesh.explicit_axes:
            return tune(key, search_key)
        # `jax.make_mesh` puts shardings into types, which few training functions are written for.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(tune, out_sharding=jax.P())(key, search_key)

    def _tune(self, key: Array, search_key: Array, retrains: bool) -> Tuned:
        fresh = jax.random.fold_in(key, FRESH)
        if self.search.is_needed:
            position, picked = self._search(key, search_key)
            scored = self._train(fresh, position) if retrains else picked
        else:
            position = self._start
            picked = scored = self._train(fresh if retrains else key, position)
        test = scored.validation if scored.test is None else scored.test
        # Where no trial had a score, the pick shows only where the range lies, and so would its fresh run.
        is_sound = jnp.isfinite(picked.validation) & jnp.isfinite(scored.validation) & jnp.isfinite(test)
        return Tuned(
            setting=self._setting(position),
            validation=picked.validation,
            test=jnp.where(is_sound, test, jnp.nan),
            outputs=scored.outputs,
            at_edge=jnp.any(self.search.beyond(position) > 0),
        )

    def _search(self, key: Array, search_key: Array) -> tuple[Array, Run]:
        """The last round's best trial. Rounds are cut into batches of one size, so that `train` compiles once."""
        search, rounds = self.search, self.search.rounds
        size = math.gcd(*(len(each.points) for each in rounds))
        batches = jax.tree.map(lambda *parts: np.vstack(parts).reshape(-1, size, len(search.names)), *rounds)
        numbers = np.repeat(range(len(rounds)), [len(each.points) // size for each in rounds])
        shifts = jax.random.uniform(search_key, (len(rounds), len(search.names)))[numbers]

        def try_batch(carry: Any, batch: Any) -> tuple[Any, None]:
            (centre, best), (layout, shift, opens_round, is_spare) = carry, batch
            centre = jnp.where(opens_round, best[0], centre)
            positions = search.trials(layout, centre, shift)
            own_key = jnp.where(is_spare, jax.random.fold_in(key, SPARE), key) if search.spare_rounds else key
            runs = jax.vmap(self._train, (None, 0))(own_key, positions)
            index = search.best(layout, positions, self._loss(runs))
            new = jax.tree.map(lambda array: array[index], (positions, runs))
            is_best = opens_round | (self._loss(new[1]) < self._loss(best[1]))
            return (centre, jax.tree.map(partial(jnp.where, is_best), new, best)), None

        nothing = jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(self._train, key, self._start)
        )
        steps = (batches, shifts, np.diff(numbers, prepend=-1) > 0, numbers < search.spare_rounds)
        (_, best), _ = lax.scan(try_batch, (self._start, (self._start, nothing)), steps)
        return best

    def _loss(self, run: Run) -> Array:
        return jnp.where(jnp.isfinite(run.validation), self._sign * run.validation, jnp.inf)

    def _setting(self, position: Array) -> dict[str, Array]:
        return {
            name: weak(jnp.asarray(self._lists[name])[at.astype(int)] if name in self._lists else 10**at)
            for name, at in zip(self.search.names, position, strict=True)
        }


def weak(value: Array) -> Array:
    """Typed as a Python number is, so that a rate does not widen a bfloat16 model."""
    return lax.full_like(np.zeros((), value.dtype).item(), value)


def _of_arrays(run: Run) -> Run:
    for path, leaf in jax.tree.leaves_with_path(run.outputs):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
            raise JbenchError(
                f"A run's outputs are arrays, and {jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Leave it "
                "out, as equinox.filter(model, equinox.is_array) does, or use jbench.pure."
            )
    return run


def as_list(name: str, axis: Any) -> Any:
    if isinstance(axis, tuple) and len(axis) == 2:
        raise JbenchError(f"The axis {name} could be a range or two values. Write log_range{axis} or {list(axis)}.")
    values = np.atleast_1d(axis)
    if values.ndim > 1 or not values.size or values.dtype.kind not in "biuf":
        raise JbenchError(
            f"The axis {name} is a log_range or a list of numbers, not {axis!r}. For values that cannot be traced, "
            "write a function for each, or use jbench.pure."
        )
    return values
