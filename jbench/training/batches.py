"""From a seed's key to its data, and from a track's budget to the batch of each step."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jbench.errors import JbenchError
from jbench.spec.arm import Augment
from jbench.spec.track import MAX_STEPS, Pair, Splits, Track, count, row_arrays, rows
from jbench.training.precision import stated
from jbench.xla.tracing import trace

SEED = jax.ShapeDtypeStruct((2,), np.uint32)
STEP = jax.ShapeDtypeStruct((), np.int32)
_CURVE_POINTS = 20
# Scoring a row costs about a third of training on it, so the validation curve adds 3 to 4% to a run.
_WATCHED_SHARE = 0.1
_FEWEST_WATCHED = 8
# In a shorter run of epochs, compiling a validation curve would take longer than the training.
_EXAMPLES_FOR_A_CURVE = 100_000
# An order that is drawn ahead serves all of a seed's trials. A longer one is drawn pass by pass.
_LONGEST_ORDER = 2**21


class Stream(IntEnum):
    """A seed's random streams. Each use has its own, so that what one arm draws never shifts the other's."""

    DATA, ORDER, WEIGHTS, DROPOUT, OPTIMIZER, BUILDER, PROBE, RESEED, TRACK_AUGMENT, RECIPE_AUGMENT = range(10)

    def of(self, key: Array) -> Array:
        return jax.random.fold_in(key, int(self))


class Drawn(NamedTuple):
    """A seed's data, and the order `[passes, rows]` of its training rows where that is drawn ahead."""

    splits: Splits
    order: Array | None


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How a run divides into passes, batches and the points of its curves.

    Attributes:
        steps: The length of the run.
        batch: The rows in a full batch.
        n_train: The rows of the training split, or None where it is drawn by step. The run is then one pass.
        full_batches: The full batches in a pass.
        ragged: The rows in the last batch of a pass, or 0 where there is no smaller one.
        point_every: The steps between two points of a curve. The last point is at the end of the run.
        watched: The validation rows that are scored at each point, or 0 where there is no such curve.
    """

    steps: int
    batch: int
    n_train: int | None
    full_batches: int
    ragged: int
    point_every: int
    watched: int

    @property
    def pass_steps(self) -> int:
        return self.full_batches + 1 if self.ragged else self.full_batches

    @property
    def passes(self) -> int:
        return -(-self.steps // self.pass_steps)

    @property
    def curve_steps(self) -> list[int]:
        return [*range(self.point_every, self.steps, self.point_every), self.steps]


def budget_of(track: Track, splits: Splits) -> Budget:
    if callable(splits.train):
        if track.steps is None:
            raise JbenchError(f"{track.name} draws its batches by step, and so has no epochs. Give it steps instead.")
        n_train, batch, full_batches, ragged = None, track.batch_size, track.steps, 0
    else:
        n_train = count(splits.train)
        batch = min(track.batch_size, n_train)
        full_batches, ragged = n_train // batch, 0 if track.drop_last else n_train % batch
    if track.steps is None:
        point_every = full_batches + 1 if ragged else full_batches
        steps = (track.epochs or 0) * point_every
    else:
        steps, point_every = track.steps, max(1, track.steps // _CURVE_POINTS)
    if steps > MAX_STEPS:
        raise JbenchError(f"A run would have {steps:,} steps, and the limit is {MAX_STEPS:,}. Use fewer epochs.")
    watched = int(_WATCHED_SHARE * point_every * batch)
    is_cheap = steps * batch >= _EXAMPLES_FOR_A_CURVE and watched >= _FEWEST_WATCHED and track.predict is None
    watched = min(max(watched, _FEWEST_WATCHED), count(splits.validation)) if track.steps or is_cheap else 0
    return Budget(
        steps=steps,
        batch=batch,
        n_train=n_train,
        full_batches=full_batches,
        ragged=ragged,
        point_every=point_every,
        watched=watched,
    )


def key_of(seed: int) -> Array:
    """A seed's key. Below 2**32 it is `jax.random.key(seed)`."""
    return key_from(words_of(np.array([seed]))[0])


def words_of(seeds: NDArray[Any]) -> NDArray[np.uint32]:
    """Programs take a seed as two words, since JAX has no int64 by default."""
    return np.stack([seeds >> 32, seeds & 0xFFFFFFFF], -1).astype(np.uint32)


def key_from(words: Any) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def draw(track: Track, key: Array) -> Drawn:
    splits = draw_splits(track, key)
    return Drawn(splits, draw_order(budget_of(track, splits), key))


@stated
def draw_splits(track: Track, key: Array) -> Splits:
    """A seed's data, checked. A function that draws batches comes back traced, which makes it a pytree of arrays."""
    data = getattr(track.data, "stored", track.data)(Stream.DATA.of(key))  # A large file offers a compact form.
    is_three = isinstance(data, tuple | list) and len(data) == 3
    if not (is_three and (callable(data[0]) or _is_pair(data[0])) and all(map(_is_pair, data[1:]))):
        raise JbenchError("A track's data(key) must return Splits(train, validation, test), each an (x, y) pair.")
    train, validation, test = data

    def batch(key: Array, step: Array) -> Pair:
        drawn = _checked("A batch from train(key, step)", train(key, step))
        if count(drawn) != track.batch_size:
            raise JbenchError(
                f"train(key, step) gives {count(drawn)} examples, and the track's batch_size is {track.batch_size}. "
                "Make them agree."
            )
        return drawn

    return Splits(
        trace(batch, key, STEP) if callable(train) else _checked("The train split", train),
        _checked("The validation split", validation),
        _checked("The test split", test),
    )


def draw_order(budget: Budget, key: Array) -> Array | None:
    if budget.n_train is None or (budget.passes > 1 and budget.passes * budget.n_train > _LONGEST_ORDER):
        return None
    return jax.vmap(partial(jax.random.permutation, x=budget.n_train))(pass_keys(budget, key))


def pass_keys(budget: Budget, key: Array) -> Array:
    """The key that shuffles the rows for each pass."""
    return jax.random.split(Stream.ORDER.of(key), budget.passes)


def batch_at(splits: Splits, key: Array, step: Any) -> Pair:
    """The batch of a split that is drawn by step."""
    step = jnp.asarray(step, jnp.int32)
    return splits.train(jax.random.fold_in(Stream.ORDER.of(key), step), step)


def training_rows(splits: Splits, key: Array, batches: int) -> Pair:
    """The training split or, where it is drawn by step, this many of its first batches as one pair."""
    if not callable(splits.train):
        return splits.train
    stacked = lax.map(partial(batch_at, splits, key), jnp.arange(batches))
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), stacked)


def take(examples: Any, index: Any) -> Any:
    """The rows at an array of indices that are known to exist."""
    return rows(examples, index, lambda a, i: a.at[i].get(mode="promise_in_bounds", wrap_negative_indices=False))


def subsample(examples: Any, size: int) -> Any:
    """At most `size` rows: the same ones for every seed and arm, and from all over a split that may be sorted."""
    if size >= count(examples):
        return examples
    return take(examples, np.sort(np.random.default_rng(0).choice(count(examples), size, replace=False)))


def at_step(function: Callable[..., Any] | None, step: Array) -> Callable[..., Any] | None:
    """A loss, a penalty or an augmentation, given the step if it has a parameter `step` with no default."""
    named = function and inspect.signature(function).parameters.get("step")
    return partial(function, step=step) if function and named and named.default is named.empty else function


def augmented(augment: Augment | None, key: Array, step: Array, batch: Pair) -> Pair:
    if (augment := at_step(augment, step)) is None:
        return batch
    return _checked("A batch from augment(key, x, y)", augment(jax.random.fold_in(key, step), *batch))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _checked(name: str, pair: Any) -> Pair:
    if not _is_pair(pair):
        raise JbenchError(f"{name} must be an (x, y) pair, not {type(pair).__name__}.")
    pair = jax.tree.map(jnp.asarray, tuple(pair))
    lengths = {array.shape[:1] for array in row_arrays(pair)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = jax.tree.map(jnp.shape, pair)
        raise JbenchError(f"{name} has the shapes {shapes}. x and y need the same rows, at least one.")
    return pair
