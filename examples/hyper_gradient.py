"""Tune a learning rate by gradient descent through the whole training run."""

import jax
import jax.numpy as jnp

import jbench as jb


@jax.jit
@jax.value_and_grad
def log_score(log_lr):
    return jnp.log(jb.fit("tabular", jb.adam, {"lr": jnp.exp(log_lr)}, jax.random.key(0)).validation)


log_lr, scores = jnp.log(1e-3), []
for _ in range(8):
    value, slope = log_score(log_lr)
    scores.append(float(jnp.exp(value)))
    print(f"lr {jnp.exp(log_lr):.4f}: validation error {scores[-1]:.1f}")
    log_lr -= 0.4 * jnp.sign(slope)
assert scores[-1] < scores[0] / 5
