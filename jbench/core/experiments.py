"""Two arms, tuned alike on paired seeds, and the test of their difference."""

import warnings
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jbench.core import sign_flips
from jbench.core.tuning import SEARCH, Space, Train, Tuned, Tuner, as_list, dataclass
from jbench.errors import JbenchError
from jbench.ranges import Range


@dataclass(frozen=True)
class Difference:
    """What paired scores show. A difference is real at 5% where `p_value < 0.05`.

    Attributes:
        difference: The idea's mean less the baseline's.
        low: The lowest difference that the test does not reject at 5%. With under 6 seeds it is -inf.
        high: The highest.
        p_value: The two-sided p of the sign-flip test: exact up to 20 seeds, and from 65,536 fixed draws beyond.
    """

    difference: Array
    low: Array
    high: Array
    p_value: Array


@dataclass(frozen=True)
class Experiment(Difference):
    """The fields of `Difference`, for the test scores of two tuned arms.

    Attributes:
        diverged: The seeds on which an arm has no finite score. There it counts as the worst finite one of both arms.
        baseline: Each seed's pick, with a leading axis of seeds.
        idea: Likewise.
    """

    diverged: Array
    baseline: Tuned
    idea: Tuned


def compare(baseline: Any, idea: Any) -> Difference:
    """Test paired scores.

    Args:
        baseline: The baseline's score on each seed.
        idea: The idea's on the same seeds.

    Returns:
        The difference with its interval and its p, as a pytree. All are NaN if a score is not finite.

    Examples:
        >>> from jbench import core
        >>> float(core.compare([5.0, 5.2, 4.9, 5.1, 5.3, 4.5], [4.5, 4.8, 4.4, 4.5, 4.7, 4.1]).p_value)
        0.03125
    """
    baseline, idea = (sign_flips.gathered(jnp.asarray(scores, float)) for scores in (baseline, idea))
    chex.assert_rank([baseline, idea], 1)
    chex.assert_equal_shape([baseline, idea])
    is_finite = jnp.isfinite(idea - baseline).all()
    differences = jnp.where(is_finite, idea - baseline, 0)
    slack = sign_flips.rounding(differences.dtype, jnp.abs(baseline) + jnp.abs(idea), differences)
    p_value, ((low, high),) = sign_flips.test(differences, slack, jnp.ones_like(differences)[None])
    found = Difference(difference=differences.mean(), low=low, high=high, p_value=p_value)
    return jax.tree.map(lambda value: jnp.where(is_finite, value, jnp.nan), found)


def experiment(
    baseline: Train,
    idea: Train,
    space: Space,
    keys: Array,
    lower_is_better: bool = True,
    idea_space: Space | None = None,
) -> Experiment:
    """Tune both arms on each seed, and test the difference of their test scores.

    Args:
        baseline: A training function, as for `tune`.
        idea: Another.
        space: The axes that are tuned.
        keys: One key for each seed. Both arms get it.
        lower_is_better: The direction of the scores.
        idea_space: The idea's axes, where they are not the baseline's.

    Returns:
        The comparison and both arms' picks, as a pytree.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jbench import core
        >>> def plain(key, lr):
        ...     return 1 + jnp.log10(lr / 0.02) ** 2 + 0.01 * jax.random.normal(key)
        >>> def mine(key, lr):
        ...     return 0.9 * plain(key, 3 * lr)
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> result = core.experiment(plain, mine, {"lr": core.log_range(1e-4, 1e-1)}, keys)
        >>> round(float(result.difference), 1), bool(result.p_value < 0.05)
        (-0.1, True)
    """
    if not hasattr(keys, "dtype") or keys.ndim != (1 if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) else 2):
        raise JbenchError("keys holds one JAX key for each seed, as from jax.random.split(jax.random.key(0), 16).")
    idea_space = space if idea_space is None else idea_space
    shared = _shared_lists(space, idea_space)
    tuners = Tuner(baseline, space, shared, lower_is_better), Tuner(idea, idea_space, shared, lower_is_better)

    def of_seed(key: Array) -> list[Tuned]:
        if not any(each.uses_key(key) for each in tuners):
            warnings.warn("No score depends on the key, so the seeds are copies and p means nothing.", stacklevel=1)
        retrains = any(each.search.is_needed for each in tuners) and any(each.has_one_score(key) for each in tuners)
        # With one shift for both arms the differences would be skewed, and the test assumes symmetry.
        return [each.tune(key, jax.random.fold_in(key, SEARCH + i), retrains) for i, each in enumerate(tuners)]

    theirs, own = jax.vmap(of_seed)(keys)
    tests = jnp.stack([sign_flips.gathered(theirs.test), sign_flips.gathered(own.test)])
    found: Any = compare(*jnp.where(jnp.isnan(tests), worst(tests, lower_is_better), tests))
    return Experiment(**found, diverged=jnp.isnan(tests).any(axis=0).sum(), baseline=theirs, idea=own)


def worst(scores: Any, lower_is_better: bool) -> Any:
    """The worst finite score in an array of JAX or NumPy, which stands in for a diverged one. Else an infinity."""
    xp, sign = scores.__array_namespace__(), 1 if lower_is_better else -1
    return sign * xp.max(xp.where(xp.isfinite(scores), sign * scores, -xp.inf))


def _shared_lists(space: Space, other: Space) -> list[str]:
    both = [name for name in space.keys() & other.keys() if not isinstance(space[name], Range)]
    lists = [name for name in both if not isinstance(other[name], Range)]
    return [name for name in lists if len(as_list(name, space[name])) == len(as_list(name, other[name]))]
