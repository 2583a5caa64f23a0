"""Sign flips that several tests share, and the step-down correction that they allow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.stats.permutation import subset_sums
from jbench.stats.verdicts import DRAWS, EXACT_PAIRS

_BLOCK = 8
TIE = 1e-12  # Standardised statistics this close count as equal.


def step_down(diffs: NDArray[Any], slack: NDArray[Any]) -> list[float]:
    """Two-sided p-values for several rows of paired differences, corrected so that all share one error rate.

    This is the step-down max-T of Westfall and Young: a row is compared with the largest statistic, under each flip,
    of itself and all weaker rows. One row alone gets the p of `permutation_test`.

    Args:
        diffs: A row for each test and a column for each seed, with zero where a test lacks the seed.
        slack: Each difference's rounding allowance.
    """
    rows = np.where(diffs.sum(axis=1, keepdims=True) < 0, -diffs, diffs) - slack
    rows = np.ldexp(rows, -np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1])
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    # Rounding alone is no evidence, and must not weigh on the other rows.
    norms[(np.abs(diffs) <= slack).all(axis=1) | (norms[:, 0] == 0)] = np.inf
    observed = rows.sum(axis=1, keepdims=True) / norms
    order = np.argsort(observed[:, 0], kind="stable")
    rows, norms, observed = rows[order], norms[order], observed[order]

    hits, largest = np.zeros(len(rows)), np.full(1, -np.inf)
    for i, sums in enumerate(_sums_by_row(rows)):
        inside, outside = sums[: len(sums) // 2], sums[::-1][: len(sums) // 2]
        hits[i] = np.sum((np.minimum(inside, outside) <= 0) | (largest >= observed[i] - TIE))
        largest = np.maximum(largest, np.abs(inside - outside) / norms[i])
    seeds = rows.shape[1]
    p_values = hits / 2 ** (seeds - 1) if seeds <= EXACT_PAIRS else (hits + 1) / (DRAWS + 1)
    return in_given_order(p_values, order)


def smallest_p(seeds: int) -> float:
    """The p of differences that all have one sign."""
    return 2.0 ** (1 - seeds) if seeds <= EXACT_PAIRS else 1 / (DRAWS + 1)


def in_given_order(p_values: NDArray[Any], weakest_first: NDArray[Any]) -> list[float]:
    """The last step of a step-down: no test gets a smaller p than a stronger one has."""
    stepped = np.maximum.accumulate(np.minimum(p_values, 1.0)[::-1])[::-1]
    return [float(p) for p in stepped[np.argsort(weakest_first)]]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values: rejecting those below alpha keeps the chance of any false rejection below it."""
    order = np.argsort(p_values, kind="stable")
    stepped = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1.0)[np.argsort(order)].tolist()


def _sums_by_row(rows: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Each row's sums over the subsets of `permutation_test`. Rows go in blocks of one size, which compiles once."""
    for first in range(0, len(rows), _BLOCK):
        block = rows[first : first + _BLOCK]
        yield from subset_sums(np.pad(block, ((0, _BLOCK - len(block)), (0, 0))))[: len(block)]
