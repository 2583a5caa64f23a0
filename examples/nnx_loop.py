"""Does a denoiser learn more from a cosine schedule of its learning rate? An NNX model, in a loop of its own.

The batches have no targets: the model predicts the noise that was added to points on a spiral.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jbench as jb

STEPS = 300


class Denoiser(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(3, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x, level):
        return self.out(nnx.silu(self.hidden(jnp.concatenate([x, level], -1))))


def denoising_loss(model, key, size):
    along, level, noise = jax.random.split(key, 3)
    turn = jax.random.uniform(along, (size, 1), maxval=6.0)
    level, noise = jax.random.uniform(level, (size, 1)), jax.random.normal(noise, (size, 2))
    noisy = turn / 3 * jnp.concatenate([jnp.cos(turn), jnp.sin(turn)], -1) + level * noise
    return jnp.mean((model(noisy, level) - noise) ** 2)


def train(key, lr, schedule):
    start, batches, validation, test = jax.random.split(key, 4)
    model = Denoiser(nnx.Rngs(start))
    optimizer = nnx.Optimizer(model, optax.adam(lambda step: lr * schedule(step)), wrt=nnx.Param)

    @nnx.scan
    def steps(state, key):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(denoising_loss)(model, key, 32)
        optimizer.update(model, grads)
        return state, loss

    _, losses = steps((model, optimizer), jax.random.split(batches, STEPS))
    scores = {"validation": denoising_loss(model, validation, 2048), "test": denoising_loss(model, test, 2048)}
    return {**scores, "train_curve": losses, "weights": nnx.state(model)}


LR = jb.log_range(1e-3, 1)
constant = jb.pure(partial(train, schedule=optax.constant_schedule(1.0)), name="constant", lr=LR)
cosine = jb.pure(partial(train, schedule=optax.cosine_decay_schedule(1.0, STEPS)), name="cosine", lr=LR)
idea = jb.Idea(jb.ScriptTrack("spiral", metric="denoising loss"), cosine, baseline=constant)
