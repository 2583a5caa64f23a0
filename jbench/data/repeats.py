"""Rows that occur more than once, and so can be both learned and tested."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jbench.errors import Serious

_WORTH_A_WARNING = 0.01  # Of the rows.
_FEW_COLUMNS = 64


def first_equal_rows(*arrays: NDArray[Any]) -> NDArray[np.intp]:
    """For each row, the index of the first row that equals it in all the arrays.

    Examples:
        >>> import numpy as np
        >>> first_equal_rows(np.array([[1, 2], [3, 4], [1, 2]])).tolist()
        [0, 1, 0]
    """
    # Hashes, since sorting the rows themselves would copy a set of images several times.
    hashes = [hash(tuple(row.tobytes() for row in rows)) for rows in zip(*arrays, strict=True)]
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first[inverse]


def joined(originals: NDArray[np.intp], groups: NDArray[Any]) -> NDArray[Any]:
    """Larger groups, in which any two groups that share a repeated row are one."""
    group = pd.factorize(groups)[0]
    links = coo_array((np.ones(len(group)), (group, group[originals])), shape=(group.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][group]


def describe_repeats(
    x: NDArray[Any], y: NDArray[Any], originals: NDArray[np.intp], splitting: NDArray[Any] | None, way_out: str
) -> tuple[list[str], list[str]]:
    """The notes and the warnings about repeated rows that can land in different splits."""
    repeated = originals != np.arange(len(x))
    can_leak = repeated if splitting is None else splitting != splitting[originals]
    if not can_leak.any():
        return [], []
    found = f"{can_leak.sum():,} of the {len(x):,} rows are duplicates of an earlier row"
    if x.ndim == 2 and x.shape[1] <= _FEW_COLUMNS:
        unrelated = np.random.default_rng(0).permuted(x, axis=0)
        by_chance = np.sum(first_equal_rows(unrelated, y) != np.arange(len(x)))
        if by_chance >= 0.75 * repeated.sum():
            return [f"{found}, about as many as chance gives with so few different values."], []
    if can_leak.mean() < _WORTH_A_WARNING:
        return [f"{found}."], []
    return [], [
        Serious(f"{found}. A model can be tested on rows that it was trained on, which rewards memorising. {way_out}")
    ]
