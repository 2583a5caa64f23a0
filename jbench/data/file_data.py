"""A file's stored rows as each seed's three splits."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from jbench.data.encoding import OneHot, Scaling, scaling_in_blocks, scaling_of
from jbench.data.splitting import Rows, Splitter
from jbench.spec.lookup import Lookup
from jbench.spec.track import Splits

# Smaller inputs are decoded once for each seed, which is faster than decoding every batch.
MAX_DECODED_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class FileData:
    """A track's `data`: called with a key, it gives a seed's splits, standardised on its training rows.

    `x` is stored with images as bytes and categories as indices. `y` has class indices, or floats to standardise.
    """

    x: NDArray[Any]
    y: NDArray[Any]
    one_hot: OneHot | None
    splitter: Splitter

    def __call__(self, key: Array) -> Splits:
        parts = self.splitter.rows(key)
        x = jnp.asarray(self.one_hot.expand(self.x) if self.one_hot else self.x)
        xs = [x[rows] for rows in parts]
        scaling = scaling_of(xs[0], self.one_hot.is_number if self.one_hot else True)
        return Splits(*zip(map(scaling.apply, xs), self._targets(parts), strict=True))

    def stored(self, key: Array) -> Splits:
        """The same splits for the training loop. Those of a large file look up and decode a batch at a time."""
        inputs = len(self.one_hot.column) if self.one_hot else math.prod(self.x.shape[1:])
        if 4 * inputs * len(self.x) <= MAX_DECODED_BYTES:
            return self(key)
        parts, x = self.splitter.rows(key), jnp.asarray(self.x)
        scaling = scaling_in_blocks(x, jnp.asarray(parts[0]), self.one_hot)
        xs = [Lookup(jnp.asarray(rows), (x, scaling), self._decode) for rows in parts]
        return Splits(*zip(xs, self._targets(parts), strict=True))

    def _decode(self, source: tuple[Array, Scaling], index: Array) -> Array:
        stored, scaling = source
        return scaling.apply(self.one_hot.expand(stored[index]) if self.one_hot else stored[index])

    def _targets(self, parts: Rows) -> list[Array]:
        ys = [jnp.asarray(self.y)[rows] for rows in parts]
        if self.y.dtype.kind != "f":
            return ys
        return list(map(scaling_of(ys[0]).apply, ys))
