"""Sharing runs between the processes of a `jax.distributed` job. With one process, each function does nothing."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray


def mine(seeds: NDArray[Any]) -> NDArray[np.bool_]:
    """Which runs this process computes. A seed's runs stay together, since they share their data."""
    return np.unique(seeds, return_inverse=True)[1] % jax.process_count() == jax.process_index()


def exchange(records: NDArray[Any]) -> NDArray[Any]:
    """Every process's records, where each has left the others' rows zero."""
    if jax.process_count() == 1:
        return records
    from jax.experimental.multihost_utils import process_allgather

    return np.bitwise_or.reduce(np.asarray(process_allgather(records.view(np.uint8))), axis=0).view(records.dtype)
