"""Handwritten 8×8 digits, as images for a small CNN or as sequences of rows or pixels for a GRU.

The data are Alpaydin and Kaynak's optical digits from the UCI repository, as scikit-learn ships them.
"""

import jax
import jax.numpy as jnp
from jax import Array

import jbench as jb

IMAGES = 1797
METRICS = {"accuracy": jb.losses.accuracy, "cross_entropy": jb.losses.cross_entropy}
LAYOUTS = {"image": (8, 8, 1), "rows": (8, 8), "pixels": (64, 1)}


def make(
    n_train: int = 1152,
    n_test: int = 320,
    noise: float = 0.0,
    metric: str = "accuracy",
    layout: str = "image",
    width: int = 16,
) -> jb.Track:
    shape, n = jb.choose("layout", layout, LAYOUTS), n_train + 2 * n_test
    if n > IMAGES:
        raise jb.JbenchError(f"There are {IMAGES} digits, and n_train + 2·n_test is {n}. Ask for fewer.")

    def data(key: Array) -> jb.Splits:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        order_key, noise_key = jax.random.split(key)
        order = jax.random.permutation(order_key, IMAGES)[:n]
        x = jnp.asarray(images / 8 - 0.6, float)[order].reshape(n, *shape)
        x += noise * jax.random.normal(noise_key, x.shape) if noise else 0
        return jb.Splits.cut(x, jnp.asarray(labels)[order], n_train, n_test)

    cnn, gru = jb.models.CNN(10, (width, 2 * width)), jb.models.Recurrent(jb.models.GRU(4 * width), 10)
    model, name = (cnn, "cnn_small") if layout == "image" else (gru, "gru")
    loss, score = jb.losses.cross_entropy, jb.choose("metric", metric, METRICS)
    return jb.Track("vision", data, model, loss, 8, 64, score, metric != "accuracy", model_name=name, fixed_rows=True)


track = make()
