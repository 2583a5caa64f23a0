"""From a seed to its key and its data, as programs."""

import hashlib
import random
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jbench.errors import JbenchError, Serious
from jbench.spec.arm import Arm
from jbench.spec.axes import RATE_NAMES, Setting, static
from jbench.spec.track import Splits, Track
from jbench.training import batches
from jbench.training.batches import SEED, key_from, words_of
from jbench.xla.programs import Chunking, Program

MAX_SEED_BYTES = 16 << 30


def size_of(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def watch_global_randomness() -> Callable[[str], list[str]]:
    """A function that gives a warning about its subject if a global generator has been drawn from since this call."""

    def states() -> dict[str, Any]:
        return {"NumPy's": [np.asarray(part).tolist() for part in np.random.get_state()], "Python's": random.getstate()}

    before = states()

    def warnings(subject: str) -> list[str]:
        return [
            Serious(
                f"{subject} draws from {name} global random generator. That happens once, when it is traced, so all "
                "seeds and steps share the draw and the verdict speaks for that draw alone. Draw from a JAX key "
                "instead."
            )
            for name, state in states().items()
            if state != before[name]
        ]

    return warnings


def blame_a_traced_float(arm: Arm, floats: Setting, trace: Callable[[Arm, Setting], Any], error: Exception) -> None:
    """Raise a plainer error if the arm traces once some floats are Python numbers, which `trace` is given too."""
    for names in [*([name] for name in floats), list(floats)]:
        try:
            trace(arm.over(**{name: static([floats[name]]) for name in names}), {name: floats[name] for name in names})
        except Exception:
            continue
        message = (
            f"{' and '.join(names)} cannot be traced: the code needs a plain number there. "
            f"Declare the axis as {names[0]}=jbench.static([...]), which compiles once for each value."
        )
        if len(names) == 1 and names[0] in RATE_NAMES:
            message += " For a schedule, build it with a peak of 1 and pass lambda t: lr * schedule(t)."
        raise JbenchError(message) from error


class TracedData:
    """A track's splits, in two parts: the arrays that are each seed's own, and those that all seeds share."""

    def __init__(self, track: Track) -> None:
        randomness = watch_global_randomness()
        self.draw = Program(lambda seed: batches.draw_splits(track, key_from(seed)), SEED)
        self.warnings = randomness(f"The data of {track.name}")
        self.shapes: Splits = self.draw.outputs
        self._is_own = self.draw.uses(0)
        self.is_same_for_all_seeds = not any(self._is_own) and not callable(self.shapes.train)
        if (size := size_of(self.own_part(self.shapes))) > MAX_SEED_BYTES:
            raise JbenchError(
                f"One seed's data takes {size / 2**30:,.1f} GiB, and the limit is {MAX_SEED_BYTES >> 30} GiB. "
                "Use fewer examples, or draw the batches by step."
            )
        # An array that the splits only pass on, such as a file of tokens, is used as it is, and once.
        shared = [i for i, is_own in enumerate(self._is_own) if not is_own]
        untouched = {i: self.draw.untouched(i) for i in shared}
        first_use: dict[int, int] = {}
        self._same_as = {i: i if untouched[i] is None else first_use.setdefault(id(untouched[i]), i) for i in shared}
        self._untouched = {i: untouched[i] for i in first_use.values()}
        self._computed = [i for i in shared if untouched[i] is None]
        leaves = jax.tree.leaves(self.shapes)
        self.shared_shapes = {i: leaves[i] for i in self._same_as.values()}
        self._shared: dict[tuple[Any, ...], dict[int, Array]] = {}

    def own_part(self, splits: Splits) -> list[Any]:
        return [leaf for leaf, is_own in zip(jax.tree.leaves(splits), self._is_own, strict=True) if is_own]

    def shared(self, chunking: Chunking) -> dict[int, Array]:
        """The arrays that all seeds share, on these devices."""
        if chunking.devices not in self._shared:
            arrays = self._untouched | self._compute_shared(chunking.devices[0])
            self._shared[chunking.devices] = jax.device_put(arrays, chunking.sharding(False))
        return self._shared[chunking.devices]

    def join(self, own: list[Any], shared: dict[int, Any]) -> Splits:
        remaining = iter(own)
        leaves = [next(remaining) if is_own else shared[self._same_as[i]] for i, is_own in enumerate(self._is_own)]
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def _compute_shared(self, device: Any) -> dict[int, Any]:
        if not self._computed:
            return {}
        program = Program(
            lambda seed: {i: a for i, a in enumerate(jax.tree.leaves(self.draw(seed))) if i in self._computed}, SEED
        )
        arrays = program.compile(Chunking(1, (device,)), [True])(np.zeros((1, 2), np.uint32))
        return {i: to_host(array)[0] for i, array in arrays.items()}


class Source:
    """What a run at one budget is given: the track's data, and the order of its rows."""

    def __init__(self, track: Track, data: TracedData) -> None:
        self.track, self.data = track, data
        self.budget = batches.budget_of(track, data.shapes)
        self._order = Program(lambda seed: batches.draw_order(self.budget, key_from(seed)), SEED)
        self.own = Program(lambda seed: (data.own_part(data.draw(seed)), self._order(seed)), SEED)

    @cached_property
    def digest(self) -> str | None:
        return (
            self.data.draw.digest
            and hashlib.sha256(f"{self.data.draw.digest}{self._order.digest}".encode()).hexdigest()
        )

    @property
    def bytes_per_seed(self) -> int:
        """What decides the chunk size. A run of epochs counts its whole order, even if that is drawn pass by pass."""
        arrays, order = self.own.outputs
        if order is None and self.track.steps is None:
            return size_of(arrays) + 4 * self.budget.passes * (self.budget.n_train or 0)
        return size_of((arrays, order))

    def join(self, own: Any, shared: dict[int, Any]) -> batches.Drawn:
        arrays, order = own
        return batches.Drawn(self.data.join(arrays, shared), order)

    def splits(self, seed: int, device: Any) -> Splits:
        """One seed's data."""
        one = Chunking(1, (device,))
        arrays, _ = self.own.compile(one, [True], hasty=True)(words_of(np.array([seed])))
        return self.data.join([to_host(array)[0] for array in arrays], self.data.shared(one))


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def to_host(array: Any) -> Any:
    """The array as NumPy's, which on a CPU copies nothing. A random key has no such form, and stays as it is."""
    return array if is_key(array) else np.asarray(array)
