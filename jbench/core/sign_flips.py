"""The paired sign-flip test, and the interval that inverts it.

Flipping the signs of a subset of the differences gives a sum at least as large as the observed one exactly when the
subset's own sum is at most zero. So the test counts subsets by their sums, and the interval is a pair of order
statistics of the subsets' means (Hartigan, 1969). Likewise a subset's sum of `differences − r × sizes` changes sign
where `r` is the ratio of its two sums, which gives an interval in percent.
"""

import math
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

ALPHA = 0.05
EXACT_PAIRS = 20  # Beyond this, subsets are drawn.
DRAWS = 2**16
_BLOCK_CELLS = 2**20


def test(differences: Array, slack: Array, sizes: Array, alpha: float = ALPHA) -> tuple[Array, Array]:
    """The two-sided p of the mean difference, and an interval for each row of `sizes`.

    Args:
        differences: `[pairs]`.
        slack: Each pair's rounding allowance, within which sums count as tied.
        sizes: `[intervals, pairs]`. A row of ones gives the interval of the mean difference.
        alpha: The intervals have the level 1 − alpha.

    Returns:
        p, and `[intervals, 2]`: the ends of all `r` for which the test does not reject `differences − r × sizes`.
    """
    chex.assert_shape([differences, slack], (sizes.shape[1],))

    @custom_vmap
    def one(rows: Array) -> tuple[Array, Array]:
        sums = subset_sums(rows)
        observed = _observed(len(differences))
        as_extreme = jnp.sum(sums[:2] <= 0, axis=1).min() + observed
        p_value = jnp.minimum(1, as_extreme.astype(sums.dtype) / (sums.shape[1] // 2 + observed))
        # The fewest subsets on one side of a value that keep it from being rejected.
        rank = math.ceil(alpha * (sums.shape[1] // 2 + observed) - observed)
        ends = lax.map(partial(_ends, rank=rank), sums[2] / sums[3:])
        # The test takes sums within rounding of zero for ties, and then so must the interval.
        with_zero = jnp.stack([jnp.minimum(ends[:, 0], 0), jnp.maximum(ends[:, 1], 0)], axis=1)
        return p_value, jnp.where(p_value < alpha, ends, with_zero)

    @one.def_vmap
    def in_turn(size: int, is_batched: Any, rows: Array) -> Any:
        """One test holds up to a million sums, so a vmap takes its tests one after the other."""
        return lax.map(one, gathered(rows)), (True, True)

    return one(lax.stop_gradient(jnp.vstack([differences - slack, -differences - slack, differences, sizes])))


def rounding(dtype: Any, magnitudes: Any, differences: Any) -> Any:
    """Each pair's slack: the rounding of scores of these magnitudes in their own dtype, and that of a sum."""
    of_scores = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
    of_a_sum = math.sqrt(len(differences)) * float(jnp.finfo(differences.dtype).eps)
    return of_scores * magnitudes + of_a_sum * abs(differences)


def subset_sums(rows: Array) -> Array:
    """Each row's sum over each subset of its columns, as `[rows, subsets]`. Reversed, they are the complements'."""
    pairs = rows.shape[1]
    if pairs <= EXACT_PAIRS:
        first, second = (_sums(half, _all_subsets(half.shape[1])) for half in jnp.split(rows, [pairs // 2], axis=1))
        return (first[:, :, None] + second[:, None, :]).reshape(len(rows), -1)

    block = min(DRAWS, 1 << ((_BLOCK_CELLS // pairs).bit_length() - 1))

    def of_block(key: Array) -> tuple[Array, Array]:
        words = jax.random.bits(key, (block, -(-pairs // 32)), jnp.uint32)
        inside = jnp.unpackbits(words.view(jnp.uint8), 1, count=pairs)
        return _sums(rows, inside), _sums(rows, 1 - inside)

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), DRAWS // block)  # The same in every test.
    inside, outside = (sums.swapaxes(0, 1).reshape(len(rows), -1) for sums in lax.map(of_block, keys))
    return jnp.concatenate([inside, outside[:, ::-1]], axis=1)


def gathered(array: Array) -> Array:
    """The array on every device, if its type says that it is sharded, as under `jax.make_mesh`."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def _observed(pairs: int) -> int:
    """Where subsets are drawn, the observed signs count as one more draw."""
    return int(pairs > EXACT_PAIRS)


def _all_subsets(size: int) -> Array:
    return (jnp.arange(2**size)[:, None] >> jnp.arange(size)) & 1


def _sums(rows: Array, subsets: Array) -> Array:
    return jnp.matmul(subsets.astype(rows.dtype), rows.T, precision="highest").T


def _ends(ratios: Array, rank: int) -> Array:
    """The `rank`-th lowest and highest. An empty subset's ratio is NaN, and lies on both sides of every value."""
    both_ways = jnp.stack([ratios, -ratios])
    low, minus_high = lax.map(partial(_lowest, rank=rank), jnp.where(jnp.isnan(both_ways), -jnp.inf, both_ways))
    return jnp.stack([low, -minus_high])


def _lowest(values: Array, rank: int) -> Array:
    """`jnp.sort(values)[rank - 1]` by bisection, which is many times faster on a million values."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.nan_to_num(low) / 2 + jnp.nan_to_num(high) / 2
        below = values <= jnp.where((low < middle) & (middle < high), middle, low)
        return lax.cond(
            below.sum() >= rank,
            lambda: (low, jnp.where(below, values, low).max()),
            lambda: (jnp.where(below, high, values).min(), high),
        )

    if rank < 1:
        return jnp.full((), -jnp.inf, values.dtype)
    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (values.min(), values.max()))[0]
