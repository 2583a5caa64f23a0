"""The three speed workloads, on jbench's public API. `torch_peer.py` trains the same ones."""

import argparse
import json
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jbench as jb
from jbench.models import dense, uniform_init

LRS = (3e-4, 1e-3, 2e-3, 3e-3, 6e-3, 1e-2)
# Training rows and scored rows. The peer scores one split, so half of it stands in for validation.
ROWS = {"tabular": (400, 400), "dynamics": (400, 160), "vision": (1024, 256)}


def tabular(key: Array, n: int) -> tuple[Array, Array]:
    x_key, noise_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (n, 10))
    a, b, c, d, e = x.T[:5]
    y = 10 * jnp.sin(jnp.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return x, (y + jax.random.normal(noise_key, (n,)) - 14.4) / 5


def dynamics(key: Array, n: int) -> tuple[Array, Array]:
    x = jax.random.normal(key, (n, 16, 3))
    return x, jnp.tanh(x.sum(2)) @ 0.8 ** jnp.arange(16.0)[::-1]


def vision(key: Array, n: int) -> tuple[Array, Array]:
    x_key, y_key = jax.random.split(key)
    y = jax.random.randint(y_key, (n,), 0, 10)
    return jax.random.normal(x_key, (n, 8, 8, 1)) + (y[:, None, None, None] - 4.5) / 4, y


class PlainCNN(nn.Module):
    """The vision model as a user would write it."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels in (16, 32):
            init = uniform_init(9 * x.shape[-1])
            x = nn.relu(nn.Conv(channels, (3, 3), kernel_init=init, bias_init=init)(x))
        return dense(x.mean((1, 2)), 10)


def track(workload: str) -> jb.Track:
    name = workload.removesuffix("_plain")
    n_train, n_scored = ROWS[name]
    generate = {"tabular": tabular, "dynamics": dynamics, "vision": vision}[name]
    model = {
        "tabular": jb.models.MLP(),
        "dynamics": jb.models.Recurrent(jb.models.GRU(64), outputs=1, unroll=16),
        "vision": jb.models.CNN(outputs=10, channels=(16, 32), strides=(1, 1), pool=True),
        "vision_plain": PlainCNN(),
    }[workload]
    loss = jb.losses.cross_entropy if name == "vision" else jb.losses.squared_error

    def data(key: Array) -> jb.Splits:
        return jb.Splits.cut(*generate(key, n_train + n_scored), n_train, n_scored // 2)

    return jb.Track(workload, data, model, loss, epochs=12, batch_size=128, drop_last=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=[*ROWS, "vision_plain"], required=True)
    parser.add_argument("--runs", type=int, default=48)
    parser.add_argument("--chunk", type=int)
    args = parser.parse_args()
    workload, settings, seeds = track(args.workload), [{"lr": lr} for lr in LRS], range(args.runs // len(LRS))
    # An accelerator's program depends on the number of runs, so there the warm-up is the whole sweep.
    jb.sweep(workload, jb.adam, settings, seeds[:1] if jax.default_backend() == "cpu" else seeds, chunk=args.chunk)
    began = time.perf_counter()
    scores = jb.sweep(workload, jb.adam, settings, seeds, chunk=args.chunk)
    seconds = time.perf_counter() - began
    loss = float(np.mean(scores.validation + scores.test) / 2)
    print(json.dumps({"runs_per_second": scores.test.size / seconds, "mean_test_loss": loss, "jax": jax.__version__}))


if __name__ == "__main__":
    main()
