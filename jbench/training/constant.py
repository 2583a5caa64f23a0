"""The best prediction that ignores the input: a baseline that does not beat it has learned nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jbench.spec.track import Splits, Track, count, rows
from jbench.training.batches import subsample, training_rows
from jbench.training.precision import stated
from jbench.training.scoring import batch_mean, scorer_of

_FIT_STEPS = 60
_STREAM_BATCHES = 256
# The most predicted values in a step of the fit, in that of tokens, and in the choice among candidates.
_FITTED_VALUES, _FITTED_TOKEN_VALUES, _JUDGED_VALUES = 2**24, 2**21, 2**24
# With fewer training rows than this for each output, a constant can overfit.
_ROWS_AN_OUTPUT = 50
_CLEAR_GAIN = 0.01
_PSEUDO_COUNTS = (0.5, 0.05)


@stated
def constant_score(track: Track, splits: Splits, key: Array, like: Any) -> Array:
    """The test score of one prediction, shaped `like` the model's, for all examples.

    It is the one that best fits the training targets, unless a plainer one is clearly better on the validation split:
    an earlier point of the fit, or the frequencies of the labels.
    """
    y = training_rows(splits, key, min(track.steps or 0, _STREAM_BATCHES))[1]
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), like)
    outputs = sum(leaf.size for leaf in jax.tree.leaves(one))
    labels = _labels(y, one)
    are_tokens = labels is not None and labels.ndim > 1

    candidates = []
    if not are_tokens or count(y) * outputs <= _FITTED_TOKEN_VALUES:
        path, losses = _fit(track, y, one, max(1, _FITTED_VALUES // outputs))
        candidates.append(rows(path, jnp.nanargmin(losses)[None]))
        if are_tokens or (outputs > 1 and count(y) < _ROWS_AN_OUTPUT * outputs):
            candidates.append(rows(path, slice(None, None, 5)))
    if labels is not None and len(candidates) != 1:
        candidates.append(_log_frequencies(track, y, labels, one))
    stacked = jax.tree.map(lambda *parts: jnp.concatenate(parts), *candidates)

    choice = 0
    if count(stacked) > 1:
        held = subsample(splits.validation[1], max(1, _JUDGED_VALUES // outputs))
        losses = lax.map(lambda constant: _loss(track, constant, held), stacked)
        losses = jnp.where(jnp.isfinite(losses), losses, jnp.inf)
        is_beaten = losses.min() + _CLEAR_GAIN * jnp.abs(losses.min()) < losses[0]
        choice = jnp.where(is_beaten, losses.argmin(), 0)  # type: ignore[assignment]
    best = rows(stacked, choice)
    return scorer_of(track, lambda targets: _repeated(best, targets))((splits.test[1], splits.test[1]))


def _repeated(constant: Any, examples: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count(examples), *leaf.shape)), constant)


def _loss(track: Track, constant: Any, y: Any) -> Array:
    return batch_mean(track.loss(_repeated(constant, y), y))[0]


def _fit(track: Track, y: Any, one: Any, most_rows: int) -> tuple[Any, Array]:
    """Each constant on the way to the best fit, and its training loss."""

    def start(leaf: Any) -> Array:
        regression = isinstance(y, Array) and jnp.issubdtype(y.dtype, jnp.floating) and y[0].size == leaf.size
        return y.mean(0).reshape(leaf.shape) if regression else jnp.zeros(leaf.shape)

    # Rprop follows signs alone, so it needs no tuning to the scale of the loss.
    rprop = optax.chain(optax.scale_by_rprop(0.01, max_step_size=1e30), optax.scale(-1))
    first, sample = jax.tree.map(start, one), subsample(y, most_rows)

    def step(carry: Any, _: None) -> tuple[Any, Any]:
        constant, state = carry
        loss, grads = jax.value_and_grad(lambda constant: _loss(track, constant, sample))(constant)
        updates, state = rprop.update(grads, state)
        return (optax.apply_updates(constant, updates), state), (constant, loss)

    return lax.scan(step, (first, rprop.init(first)), length=_FIT_STEPS)[1]


def _labels(y: Any, one: Any) -> Array | None:
    """The integer targets that the prediction could be logits of, if there are any."""
    if not hasattr(one, "shape") or not one.shape or one.shape[-1] < 2:
        return None
    fitting = (leaf for leaf in jax.tree.leaves(y) if leaf.shape[1:] == one.shape[:-1])
    return next((leaf for leaf in fitting if jnp.issubdtype(leaf.dtype, jnp.integer)), None)


def _log_frequencies(track: Track, y: Any, labels: Array, one: Any) -> Array:
    """The labels' smoothed frequencies as logits, the same at every position."""
    classes = one.shape[-1]

    def loss(y: Any) -> Any:
        return track.loss(_repeated(jnp.zeros(one.shape), y), y)

    result = jax.eval_shape(loss, y)
    is_weighted = isinstance(result, tuple) and result[1].shape == labels.shape
    weights = loss(y)[1] if is_weighted else jnp.ones(labels.shape)  # The compiler drops the loss's unused values.
    index = labels.astype(jnp.int32).ravel()
    counts = jnp.zeros(classes).at[index].add(weights.astype(float).ravel(), mode="drop", wrap_negative_indices=False)
    logits = jnp.stack([jnp.log((counts + extra) / (counts.sum() + extra * classes)) for extra in _PSEUDO_COUNTS])
    positions = math.prod(one.shape[:-1])
    return jnp.repeat(logits[:, None], positions, axis=1).reshape(len(logits), *one.shape)
