"""An actuated pendulum: from a window of (angle, velocity, torque), the state that follows.

    θ'' = −GRAVITY·sin θ − DAMPING·θ' + torque

With `metric="rollout"` the model is trained alike, but scored `horizon` steps ahead, fed its own predictions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

import jbench as jb

GRAVITY, DAMPING, DT, SUBSTEPS = 2.0, 0.2, 0.2, 4
METRICS = {"mse": jb.losses.squared_error, "mae": jb.losses.absolute_error, "rollout": jb.losses.squared_error}


def advance(state: Array, torque: Array) -> Array:
    """One step of DT under a constant torque, by the classical Runge-Kutta method."""

    def slope(s: Array) -> Array:
        return jnp.stack([s[1], -GRAVITY * jnp.sin(s[0]) - DAMPING * s[1] + torque])

    def substep(_: int, s: Array, h: float = DT / SUBSTEPS) -> Array:
        a = slope(s)
        b = slope(s + h / 2 * a)
        c = slope(s + h / 2 * b)
        return s + h / 6 * (a + 2 * b + 2 * c + slope(s + h * c))

    return lax.fori_loop(0, SUBSTEPS, substep, state)


def trajectory(start: Array, torques: Array) -> Array:
    """The states at each step, from `start` to the one after the last torque."""
    last, states = lax.scan(lambda state, torque: (advance(state, torque), state), start, torques)
    return jnp.concatenate([states, last[None]])


def roll_out(net: Callable[[Array], Array], x: Array, window: int) -> Array:
    """The last prediction of a closed loop. Past the window, `x` holds only the torques to come."""

    def step(seen: Array, torque: Array) -> tuple[Array, None]:
        newest = jnp.concatenate([net(seen), torque[:, None]], 1)
        return jnp.concatenate([seen[:, 1:], newest[:, None]], 1), None

    return net(lax.scan(step, x[:, :window], x[:, window:, 2].T)[0])


def make(
    n_train: int = 400,
    n_test: int = 160,
    window: int = 16,
    noise: float = 0.0,
    metric: str = "mse",
    horizon: int = 20,
    width: int = 64,
) -> jb.Track:
    ahead = horizon - 1 if metric == "rollout" else 0

    def data(key: Array) -> jb.Splits:
        start_key, torque_key, noise_key = jax.random.split(key, 3)
        n = n_train + 2 * n_test
        starts = jax.random.uniform(start_key, (n, 2), minval=-1) * jnp.array([2.0, 1.0])
        torques = jax.random.uniform(torque_key, (n, window + ahead), minval=-1)
        states = jax.vmap(trajectory)(starts, torques)
        observed = states[:, :window] + noise * jax.random.normal(noise_key, (n, window, 2))
        x = jnp.concatenate([jnp.pad(observed, ((0, 0), (0, ahead), (0, 0))), torques[..., None]], -1)
        splits = jb.Splits.cut(x, states[:, -1], n_train, n_test)
        return splits._replace(train=(x[:n_train, :window], states[:n_train, window]))

    return jb.Track(
        "dynamics",
        data,
        jb.models.Recurrent(jb.models.GRU(width), outputs=2),
        jb.losses.squared_error,
        epochs=12,
        batch_size=128,
        metric=jb.choose("metric", metric, METRICS),
        model_name="rnn_small",
        predict=(lambda net, x: roll_out(net, x, window)) if ahead else None,
    )


track = make()
