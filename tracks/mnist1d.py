"""MNIST-1D (Greydanus and Kobak), built offline by its authors' package, with their four models.

The published budget is 150 epochs. The default is a tenth of that, so that a verdict takes minutes.
"""

import random
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jbench as jb

METRICS = {"accuracy": jb.losses.accuracy, "cross_entropy": jb.losses.cross_entropy}


class SkipMLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        h = nn.relu(jb.models.dense(x[..., 0], 100))
        return jb.models.dense(h + nn.relu(jb.models.dense(h, 100)), 10)


MODELS = {
    "cnn": jb.models.CNN(10, channels=(25, 25, 25), strides=(2, 2, 2), kernels=(5, 3, 3)),
    "mlp": SkipMLP(),
    "logistic": jb.models.MLP(10, hidden=()),
    "gru": jb.models.Recurrent(jb.models.GRU(32), 10),
}


@cache
def generate(samples: int, seed: int) -> tuple[Any, Any]:
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples, arguments.seed = -(-samples // 10) * 10, seed
    states = random.getstate(), np.random.get_state()  # The package seeds the global generators.
    try:
        made = make_dataset(arguments)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    return np.concatenate([made["x"], made["x_test"]])[..., None], np.concatenate([made["y"], made["y_test"]])


def make(
    n_train: int = 4000, n_test: int = 1000, noise: float = 0.0, metric: str = "accuracy", model: str = "cnn"
) -> jb.Track:
    def data(key: Array) -> jb.Splits:
        # Seed 42 gives the published rows. Validation rows come from the next, so that none is taken from those.
        published, extra = generate(n_train + n_test, 42), generate(n_test, 43)
        x, y = (
            jnp.concatenate([a[:n_train], b[:n_test], a[n_train:][:n_test]])
            for a, b in zip(published, extra, strict=True)
        )
        return jb.Splits.cut(x + noise * jax.random.normal(key, x.shape) if noise else x, y, n_train, n_test)

    net, loss, score = jb.choose("model", model, MODELS), jb.losses.cross_entropy, jb.choose("metric", metric, METRICS)
    return jb.Track("mnist1d", data, net, loss, 15, 100, score, metric != "accuracy", model_name=model, fixed_rows=True)


track = make()
