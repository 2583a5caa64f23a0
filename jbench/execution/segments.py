"""Taking a chunk of long runs through their steps a segment at a time, with progress and checkpoints in between."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbench.execution.sources import is_key, size_of
from jbench.execution.store import Checkpoint

_SEGMENT_SECONDS = 0.5
_GROWTH = 4


class Interrupted(Exception):
    """The caller has stopped waiting for this chunk."""


class Segments:
    """One chunk's way through its steps.

    Attributes:
        step: The steps that its runs have taken.
        seconds: The time that it has taken, before a kill too.
    """

    def __init__(self, checkpoint: Checkpoint | None, interval: float, stop: threading.Event) -> None:
        self._checkpoint, self._interval, self._stop = checkpoint, interval, stop
        self._began = self._saved_at = time.perf_counter()
        self._length = 1
        self.step = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def resume(self, state: Any, measured: Any) -> tuple[Any, Any]:
        """The saved state with what probes had measured until then, or else these first ones."""
        like = (np.float64(0), state, measured)
        content = self._checkpoint.load() if self._checkpoint else None
        if content is None or len(content) != size_of(like):
            return state, measured
        seconds, state, measured = _from_bytes(content, like)
        self._began -= float(seconds)
        self.step = int(np.asarray(state.learner.step)[0])
        return state, measured

    def advance(self, take_steps: Callable[[Any, Any], Any], state: Any, measured: Any, until: int) -> Any:
        """The state at the step `until`. `measured` is saved beside it."""
        aim = min(_SEGMENT_SECONDS, self._interval / 2)
        while self.step < until:
            began, steps = time.perf_counter(), min(self._length, until - self.step)
            state = jax.block_until_ready(take_steps(state, np.int32(steps)))
            self.step += steps
            now = time.perf_counter()
            self._length = max(1, min(_GROWTH * self._length, math.floor(steps * aim / max(now - began, 1e-9))))
            stops = self._stop.is_set()
            if self._checkpoint and (stops or now + aim >= self._saved_at + self._interval):
                self._checkpoint.save(_to_bytes((np.float64(self.seconds), state, measured)))
                self._saved_at = time.perf_counter()
            if stops:
                raise Interrupted
        return state


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _to_bytes(tree: Any) -> bytes:
    """Only the elements: the program, which names the file, knows the shapes."""
    return b"".join(np.asarray(_plain(leaf)).tobytes() for leaf in jax.tree.leaves(tree))


def _from_bytes(content: bytes, like: Any) -> Any:
    offset = 0

    def read(leaf: Any) -> Any:
        nonlocal offset
        plain = _plain(leaf)
        array = np.frombuffer(content, plain.dtype, plain.size, offset).reshape(plain.shape).copy()
        offset += array.nbytes
        if is_key(leaf):
            key = jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
            return jax.device_put(key, leaf.sharding)
        return array

    return jax.tree.map(read, like)
