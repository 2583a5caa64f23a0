"""Does a PINN gain from drawing its points where the residual is large? It solves u'' = f, with u(0) = u(1) = 0."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jbench as jb

STEPS, POINTS = 400, 16


def exact(x):
    return jnp.sin(jnp.pi * x) + 0.2 * jnp.sin(4 * jnp.pi * x)


def error(mlp, x):
    return x * (1 - x) * mlp(8 * x - 4) - exact(x)


def residuals(mlp, points):
    return jax.vmap(jax.grad(jax.grad(partial(error, mlp))))(points)


def train(key, lr, budget, adaptive):
    start, steps, *held_out = jax.random.split(key, 4)
    weights, rest = eqx.partition(eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=start), eqx.is_array)
    optimizer = optax.adam(lambda step: lr * optax.cosine_decay_schedule(1, round(budget * STEPS))(step))

    def step(state, key):
        weights, opt_state = state
        draw, pick = jax.random.split(key)
        pool = jax.random.uniform(draw, (4 * POINTS,))
        chances = jnp.abs(residuals(eqx.combine(weights, rest), pool)) + 1e-6
        points = jax.random.choice(pick, pool, (POINTS,), p=chances) if adaptive else pool[:POINTS]
        loss, grads = jax.value_and_grad(lambda w: jnp.mean(residuals(eqx.combine(w, rest), points) ** 2))(weights)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(weights, updates), opt_state), loss

    state = (weights, optimizer.init(weights))
    (weights, _), losses = jax.lax.scan(step, state, jax.random.split(steps, round(budget * STEPS)))
    mlp, points = eqx.combine(weights, rest), [jax.random.uniform(each, (256,)) for each in held_out]
    validation, test = (jb.probes.norm(jax.vmap(partial(error, mlp))(x)) / jb.probes.norm(exact(x)) for x in points)
    return {"validation": validation, "test": test, "train_curve": losses, "mlp": mlp}


@jb.probe("The residual is spread evenly: its peak is under five times its mean", peak=jb.below(5))
def evenness(run):
    sizes = jnp.abs(residuals(run.outputs["mlp"], jnp.linspace(0, 1, 200)))
    return {"peak": sizes.max() / sizes.mean()}


uniform = jb.pure(partial(train, adaptive=False), name="uniform", lr=jb.log_range(1e-2, 1))
adaptive = jb.pure(partial(train, adaptive=True), name="adaptive", lr=jb.log_range(1e-2, 1))
idea = jb.Idea(jb.ScriptTrack("poisson", metric="relative error", scale="log"), adaptive, uniform, probes=[evenness])
