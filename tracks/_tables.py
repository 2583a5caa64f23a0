"""What the real tables share: a checked file from an installed package, its inputs made normal, and an MLP."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jbench as jb

WIDTH, DEPTH, BATCH = 64, 3, 128
HELD_OUT = 0.2
INSTALL = 'In jbench\'s folder, run: pip install ".[data]"'


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table in the file `path` of `package`. All its columns are inputs, but for `target` and those in `drop`.

    `classes` is None for a regression. `read` holds pandas' options for the file. `blocks(frame)` lists the rows that
    stay in one split, as `[blocks, rows]`. `searched` is AdamW's setting at `epochs`, from benchmarks/real_tracks.py.
    """

    name: str
    package: str
    path: str
    sha256: str
    credit: str
    target: str | int
    epochs: int
    searched: Mapping[str, float]
    classes: int | None = None
    drop: Sequence[str] = ()
    categories: Sequence[str | int] = ()
    read: Mapping[str, Any] = field(default_factory=dict)
    blocks: Callable[[Any], NDArray[Any]] | None = None

    def make(self, width: int = WIDTH, depth: int = DEPTH) -> jb.Track:
        """The track, with an MLP of `depth` hidden layers that are `width` wide."""
        if not all(isinstance(size, int) and size >= 1 for size in (width, depth)):
            raise jb.JbenchError(f"width and depth are whole numbers from 1 up, not {width!r} and {depth!r}.")
        searched = f"The baseline's AdamW was searched for {DEPTH} layers of {WIDTH} units and {self.epochs} epochs."
        elsewhere = f"{searched} This model has another size: --strong searches it again."
        as_searched = (width, depth) == (WIDTH, DEPTH)
        return jb.Track(
            self.name,
            self.data,
            jb.models.MLP(outputs=self.classes or 1, hidden=(width,) * depth),
            jb.losses.cross_entropy if self.classes else jb.losses.squared_error,
            epochs=self.epochs,
            batch_size=BATCH,
            drop_last=True,
            model_name="mlp",
            fixed_rows=True,
            baseline=jb.adamw.over(lr=jb.log_range(1e-3, 1e-1), **self.searched),
            protocol="lean",
            seeds=8,
            notes=[self.credit, searched] if as_searched else [self.credit],
            warnings=[] if as_searched else [elsewhere],
        )

    def data(self, key: Array) -> jb.Splits:
        x, y = self.arrays
        order, held = jax.random.permutation(key, len(x)), round(HELD_OUT * len(x))
        splits = jb.Splits.cut(jnp.asarray(x)[order], jnp.asarray(y)[order], len(x) - 2 * held, held)
        return jax.tree.map(lambda blocks: blocks.reshape(-1, *blocks.shape[2:]), splits)

    @cached_property
    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.encoded(_normal)

    def encoded(self, scaled: Callable[[Any], NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The inputs, with each numeric column `scaled`, and the targets. Both lead with `[blocks, rows]`."""
        import pandas as pd

        file = self._checked_file()
        read = partial(pd.read_excel, engine="calamine") if file.suffix == ".xlsx" else pd.read_csv
        frame = read(file, **self.read)
        inputs, targets = frame.drop(columns=[self.target, *self.drop]), frame[self.target].to_numpy()
        # A repeated row would be trained on and then tested on, so only its first copy is used.
        blocks = self.blocks(frame) if self.blocks else np.flatnonzero(~inputs.duplicated())[:, None]
        columns = [_one_hot(each) if name in self.categories else scaled(each) for name, each in inputs.items()]
        x = np.column_stack(columns).astype(np.float32)
        if self.classes:
            y = np.unique(targets, return_inverse=True)[1].astype(np.int32)
        else:
            y = ((targets - targets.mean()) / targets.std()).astype(np.float32)[:, None]
        return x[blocks], y[blocks]

    def _checked_file(self) -> Path:
        try:
            file = Path(str(distribution(self.package).locate_file(self.path)))
        except PackageNotFoundError:
            raise jb.JbenchError(f"The track {self.name} needs the package {self.package}. {INSTALL}") from None
        if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != self.sha256:
            raise jb.JbenchError(
                f"This version of {self.package} does not have the file that the track {self.name} was made for. "
                f"{INSTALL}"
            )
        return file


def _one_hot(column: Any) -> NDArray[Any]:
    levels, codes = np.unique(column.to_numpy(), return_inverse=True)
    return np.eye(len(levels))[codes]


def _normal(column: Any) -> NDArray[Any]:
    """Each value's rank as a normal quantile. A few far outliers would otherwise decide a network's score."""
    from scipy.special import ndtri

    return ndtri((column.rank().to_numpy() - 0.5) / len(column))
