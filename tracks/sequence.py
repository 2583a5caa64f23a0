"""The adding problem: the sum of the two marked numbers in a sequence. Always predicting 1 scores 1/6."""

import jax
import jax.numpy as jnp
from jax import Array

import jbench as jb

METRICS = {"mse": jb.losses.squared_error, "mae": jb.losses.absolute_error}


def make(
    n_train: int = 1024, n_test: int = 256, length: int = 20, noise: float = 0.0, metric: str = "mse", width: int = 32
) -> jb.Track:
    if length < 2:
        raise jb.JbenchError("The adding problem needs a length of at least 2.")

    def data(key: Array) -> jb.Splits:
        value_key, mark_key, noise_key = jax.random.split(key, 3)
        n, half = n_train + 2 * n_test, length // 2
        values = jax.random.uniform(value_key, (n, length))
        places = jax.random.randint(mark_key, (n, 2), jnp.array([0, half]), jnp.array([half, length]))
        marks = jax.nn.one_hot(places, length).sum(1)
        y = jnp.sum(values * marks, 1, keepdims=True) + noise * jax.random.normal(noise_key, (n, 1))
        return jb.Splits.cut(jnp.stack([values, marks], -1), y, n_train, n_test)

    model = jb.models.Recurrent(jb.models.GRU(width), outputs=1)
    score = jb.choose("metric", metric, METRICS)
    return jb.Track("sequence", data, model, jb.losses.squared_error, 12, 64, score, model_name="gru")


track = make()
