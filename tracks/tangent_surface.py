"""Patches of a curved surface: from a field's values at nearby points, its gradient along the surface.

An input is `[points, 7]`: each point's offset from the centre, its unit normal, and the field's rise there. Row 0 is
the centre. Turning the offsets and normals turns the target with them. `test_surface` tests on another surface.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

import jbench as jb

RADIUS = 0.2
Surface = Callable[[Array], Array]
# Each surface is where its function is zero.
SURFACES: dict[str, Surface] = {
    "sphere": lambda p: jnp.linalg.norm(p) - 1,
    "torus": lambda p: jnp.hypot(jnp.hypot(p[0], p[1]) - 1, p[2]) - 0.45,
    "deformed": lambda p: jnp.linalg.norm(p) - 1 - 0.4 * p[0] * p[1] / (p @ p) - 0.1 * jnp.sin(3 * p[2]),
}
METRICS = {"mse": jb.losses.squared_error, "mae": jb.losses.absolute_error}


class SharedMLP(nn.Module):
    """One MLP for every point, averaged over the patch."""

    width: int = 64

    @nn.compact
    def __call__(self, x: Array) -> Array:
        h = nn.relu(jb.models.dense(nn.relu(jb.models.dense(x, self.width)), self.width))
        return jb.models.dense(h.mean(1), 3)


def settle(surface: Surface, point: Array) -> tuple[Array, Array]:
    """A nearby point of the surface, by Newton's method, and the unit normal there."""

    def newton(_: int, p: Array) -> Array:
        height, slope = jax.value_and_grad(surface)(p)
        return p - height * slope / (slope @ slope)

    point = lax.fori_loop(0, 6, newton, point)
    slope = jax.grad(surface)(point)
    return point, slope / jnp.linalg.norm(slope)


def patch(surface: Surface, noise: float, draws: Array) -> tuple[Array, Array]:
    """One example from standard normal `draws` of the shape `[points + 2, 4]`."""
    (where, tilt, wave), scatter = draws[:3], draws[3:]
    centre, normal = settle(surface, where[:3] / jnp.linalg.norm(where[:3]) * (1.1 + 0.4 * jnp.tanh(where[3])))
    others, normals = jax.vmap(settle, (None, 0))(surface, centre + RADIUS * scatter[:, :3])

    def field(p: Array) -> Array:
        return 0.5 * (tilt[:3] @ p + jnp.sin(wave[:3] @ p + wave[3]))

    rises = (jax.vmap(field)(others) - field(centre)) / RADIUS + noise * scatter[:, 3]
    around = jnp.concatenate([(others - centre) / RADIUS, normals, rises[:, None]], 1)
    slope = jax.grad(field)(centre)
    return jnp.concatenate([jnp.zeros((1, 7)).at[0, 3:6].set(normal), around]), slope - normal * (normal @ slope)


def make(
    n_train: int = 400,
    n_test: int = 100,
    points: int = 12,
    noise: float = 0.05,
    metric: str = "mse",
    surface: str = "sphere",
    test_surface: str = "",
    width: int = 32,
) -> jb.Track:
    home, away = (jb.choose("surface", name, SURFACES) for name in (surface, test_surface or surface))

    def data(key: Array) -> jb.Splits:
        draws = jax.random.normal(key, (n_train + 2 * n_test, points + 2, 4))
        splits = jb.Splits.cut(*jax.vmap(lambda each: patch(home, noise, each))(draws), n_train, n_test)
        return (
            splits if away is home else splits._replace(test=jax.vmap(lambda d: patch(away, noise, d))(draws[-n_test:]))
        )

    loss, score = jb.losses.squared_error, jb.choose("metric", metric, METRICS)
    return jb.Track("tangent_surface", data, SharedMLP(width), loss, 14, 40, score, model_name="shared_mlp")


track = make()
