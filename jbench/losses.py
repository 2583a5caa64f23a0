"""Losses and metrics. Each takes `(prediction, target)` and returns one value an example."""

import jax
import jax.numpy as jnp
from jax import Array

from jbench.errors import JbenchError


def squared_error(prediction: Array, target: Array) -> Array:
    """The mean of the squared errors of each example's outputs."""
    return jnp.mean(_residual(prediction, target) ** 2, axis=1)


def absolute_error(prediction: Array, target: Array) -> Array:
    """The mean of the absolute errors of each example's outputs."""
    return jnp.mean(jnp.abs(_residual(prediction, target)), axis=1)


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Softmax cross-entropy against integer labels. A label that has no logit gives NaN."""
    _check_labels(logits, labels)
    chosen = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    entropy = -jnp.sum(jnp.where(chosen, jax.nn.log_softmax(logits), 0), axis=-1)
    return jnp.where(chosen.any(-1), entropy, jnp.nan).reshape(len(labels), -1).mean(1)


def accuracy(logits: Array, labels: Array) -> Array:
    """One where the largest logit is the label's. Higher is better. A label that has no logit gives NaN."""
    _check_labels(logits, labels)
    hits = (jnp.argmax(logits, -1) == labels).astype(jnp.float32)
    return jnp.where(labels < logits.shape[-1], hits, jnp.nan).reshape(len(labels), -1).mean(1)


def _residual(prediction: Array, target: Array) -> Array:
    if [size for size in prediction.shape if size != 1] != [size for size in target.shape if size != 1]:
        raise JbenchError(
            f"The prediction has the shape {prediction.shape} and the target {target.shape}. Make them agree."
        )
    return prediction.reshape(len(target), -1) - target.reshape(len(target), -1)


def _check_labels(logits: Array, labels: Array) -> None:
    if logits.shape[:-1] != labels.shape or jnp.issubdtype(labels.dtype, jnp.floating):
        raise JbenchError(
            f"Logits of the shape {logits.shape} need integer labels of the shape {logits.shape[:-1]}, "
            f"not {labels.dtype} of the shape {labels.shape}."
        )
