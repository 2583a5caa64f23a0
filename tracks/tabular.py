"""Friedman-1 regression: ten uniform inputs, of which five matter, and raw targets."""

import jax
import jax.numpy as jnp
from jax import Array

import jbench as jb

METRICS = {"mse": jb.losses.squared_error, "mae": jb.losses.absolute_error}


def friedman(x: Array) -> Array:
    a, b, c, d, e = x.T[:5]
    return 10 * jnp.sin(jnp.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def make(n_train: int = 400, n_test: int = 400, noise: float = 0.5, metric: str = "mse", width: int = 64) -> jb.Track:
    def data(key: Array) -> jb.Splits:
        x_key, noise_key = jax.random.split(key)
        x = jax.random.uniform(x_key, (n_train + 2 * n_test, 10))
        y = friedman(x) + noise * jax.random.normal(noise_key, (len(x),))
        return jb.Splits.cut(x, y[:, None], n_train, n_test)

    model = jb.models.MLP(outputs=1, hidden=(width, width))
    score = jb.choose("metric", metric, METRICS)
    return jb.Track("tabular", data, model, jb.losses.squared_error, 12, 128, score, model_name="mlp_tiny")


track = make()
