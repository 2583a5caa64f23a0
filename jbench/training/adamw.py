"""AdamW with every setting as an axis, from which strong baselines are searched."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbench.spec.arm import Recipe, arm
from jbench.spec.axes import log_range


def trapezoid(steps: int, warmup_share: float, decay_share: float) -> Callable[[Any], Array]:
    """A factor for the rate that rises in a line to 1, stays there, and falls in a line toward 0.

    Shares of 0 give a constant rate. The decay never starts before the warm-up ends, and no step has a rate of 0.
    """
    warmup_steps = jnp.maximum(warmup_share * steps, 1)
    decay_steps = jnp.maximum(jnp.minimum(decay_share, 1 - warmup_share) * steps, 1)

    def schedule(step: Any) -> Array:
        rising = (step + 1) / warmup_steps
        falling = (steps - step) / decay_steps
        return jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule


@arm(
    lr=log_range(1e-4, 1e-1),
    warmup_share=[0.05],
    decay_share=[0.6],
    b1=[0.9],
    b2=[0.99],
    weight_decay=[0.01],
    clip_norm=[1.0],
)
def adamw(
    model: Any,
    steps: int,
    lr: float,
    warmup_share: float,
    decay_share: float,
    b1: float,
    b2: float,
    weight_decay: float,
    clip_norm: float,
) -> Recipe:
    """AdamW with a warm-up, a linear decay and gradient clipping. Only its rate is tuned, unless you say otherwise.

    Every axis is traced, so one compiled program serves a whole search. `--strong` searches them all.

    Args:
        model: the track's model.
        steps: the length of the run, which the engine gives.
        lr: the peak learning rate.
        warmup_share: the share of the steps over which the rate rises to its peak.
        decay_share: the share of the steps, at the end, over which it falls to zero.
        b1: the decay of the mean of the gradients.
        b2: the decay of the mean of their squares.
        weight_decay: as in `optax.adamw`, a multiple of the rate. Biases and other vectors do not decay.
        clip_norm: the largest global norm of a gradient. 0 turns clipping off.

    Returns:
        A recipe that states its schedule, so that ideas can inherit it.

    Examples:
        >>> import jbench as jb
        >>> baseline = jb.adamw.over(b1=[0.8], weight_decay=jb.log_range(1e-3, 1))
        >>> baseline.tuned
        ['lr', 'weight_decay']
    """
    schedule = trapezoid(steps, warmup_share, decay_share)
    optimizer = optax.chain(
        optax.clip_by_global_norm(jnp.where(clip_norm > 0, clip_norm, jnp.finfo(jnp.float32).max)),
        optax.adamw(lambda step: lr * schedule(step), b1, b2, weight_decay=weight_decay, mask=_matrices),
    )
    return Recipe(model, optimizer, schedule=schedule)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda weights: jnp.ndim(weights) > 1, params)
