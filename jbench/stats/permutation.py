"""The core's sign-flip test for scores on the host: checked, and in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jbench.core import sign_flips
from jbench.core.sign_flips import ALPHA, rounding
from jbench.errors import JbenchError

MAX_PAIRS = 100_000
Interval = tuple[float, float]
_test, _subset_sums = jax.jit(sign_flips.test, static_argnums=3), jax.jit(sign_flips.subset_sums)


def permutation_test(diffs: ArrayLike, slack: ArrayLike | None = None) -> Any:
    """The two-sided p of the mean of paired differences: exact to 20 pairs, and from 65,536 seeded draws beyond.

    Args:
        diffs: One difference for each pair.
        slack: Each pair's rounding allowance, within which sums count as tied. It defaults to the rounding of the
            differences themselves.

    Returns:
        A float. Inside `jit` or `vmap` it is an array, and NaN where a difference is not finite.

    Examples:
        >>> import jbench as jb
        >>> jb.permutation_test([0.3, 0.1, 0.4, 0.1, 0.5, 0.9])
        0.03125
    """
    leaves = jax.tree.leaves((diffs, slack))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        traced = jnp.asarray(diffs)
        wide: Any = traced.astype(jnp.promote_types(traced.dtype, jnp.float32))
        allowed = rounding(traced.dtype, jnp.abs(wide), wide) if slack is None else jnp.asarray(slack, wide.dtype)
        p = sign_flips.test(wide, jnp.broadcast_to(allowed, wide.shape), jnp.zeros((0, len(wide))))[0]
        return jnp.where(jnp.isfinite(wide).all(), p, jnp.nan).astype(jnp.float32)
    values = checked(diffs, "differences")
    wide = values.astype(float)
    allowance = rounding(values.dtype, np.abs(wide), wide) if slack is None else np.asarray(slack, float)
    if allowance.shape not in ((), values.shape) or not (np.isfinite(allowance) & (allowance >= 0)).all():
        raise JbenchError("slack is one finite number of zero or more, or one for each pair.")
    return test_and_intervals(wide, np.broadcast_to(allowance, wide.shape), [])[0]


def test_and_intervals(
    diffs: NDArray[Any], slack: NDArray[Any], sizes: list[NDArray[Any]], alpha: float = ALPHA
) -> tuple[float, list[Interval]]:
    """p, and for each of `sizes` the multiples of it that the test does not reject as the difference."""
    rows = np.reshape(sizes, (len(sizes), len(diffs)))
    # Scaling by a power of two is exact, and keeps sums in range.
    exponent, exponents = np.frexp(np.abs(diffs).max())[1], np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1]
    with _exact_device(), np.errstate(over="ignore"):
        p, ends = _test(np.ldexp(diffs, -exponent), np.ldexp(slack, -exponent), np.ldexp(rows, -exponents), alpha)
        return float(p), list(map(tuple, np.ldexp(np.asarray(ends), exponent - exponents).tolist()))


def subset_sums(rows: NDArray[Any]) -> NDArray[Any]:
    with _exact_device():
        return np.asarray(_subset_sums(rows))


def checked(scores: ArrayLike, what: str) -> NDArray[Any]:
    values = np.asarray(scores)
    if values.ndim != 1 or not (values.dtype.kind in "biuf" or jnp.issubdtype(values.dtype, jnp.floating)):
        raise JbenchError(f"The {what} must be a flat list of numbers.")
    if not 1 <= len(values) <= MAX_PAIRS:
        raise JbenchError(f"There are {len(values):,} {what}. The test takes from 1 to {MAX_PAIRS:,}.")
    if not (finite := np.isfinite(values)).all():
        at = int(finite.argmin())
        raise JbenchError(
            f"The {what} hold {values[at]} at index {at}. Give a diverged run a bad score, and never drop it."
        )
    return values


@contextmanager
def _exact_device() -> Iterator[None]:
    """Float64 on the CPU, since a TPU only emulates it. `JAX_PLATFORMS=cuda` leaves no CPU, and then any will do."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = jax.local_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield
