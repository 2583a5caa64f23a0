"""A run as three pure functions of a key and a state, for loops of the user's own."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbench.errors import JbenchError
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, identity
from jbench.spec.track import Splits, Track, rows
from jbench.training import batches, loop
from jbench.training.loop import Fit, Progress, Training
from jbench.xla.rewrites import unbatchable_lapack, where_on_cpu, with_finite_roots
from jbench.xla.tracing import Jitted


class State(NamedTuple):
    """A run between two steps: a pytree of arrays. It holds the seed's key, from which the data are drawn again."""

    key: Array
    progress: Progress

    @property
    def step(self) -> Array:
        """The steps taken."""
        return self.progress.learner.step

    @property
    def params(self) -> Any:
        """The weights that are being trained."""
        return self.progress.learner.variables["params"]


class Trainer:
    """One arm at one setting, as pure functions. Made by `trainer`.

    Each works under `jit` and `vmap`, and compiles once. However a run's steps are divided, it is the same run.

    Examples:
        >>> import jbench as jb
        >>> jb.trainer("tabular", jb.adam, {"lr": 0.03}).steps
        48
    """

    def __init__(self, track: Track, arm: Arm, setting: Mapping[str, Any]) -> None:
        if not getattr(arm, "has_recipe", False):
            raise JbenchError(
                "This trains an arm that gives a Recipe. For any other, call it, or use jbench.benchmark."
            )
        self._floats, statics = arm.split(setting)
        # Like `jax.jit`, it traces once. But a builder that reads a global that has changed is traced again.
        read = inspect.getclosurevars(arm.build)[:2] if inspect.isfunction(arm.build) else ()
        self._programs = _programs(_Run(track, arm, identity((statics, read)), statics))

    @property
    def steps(self) -> int:
        """The length of the whole run."""
        return self._programs.steps()

    def init(self, key: Array | int) -> State:
        """The state before the first step, from a JAX key or a seed."""
        key = _as_key(key)
        return State(key, self._programs.init(key, self._floats))

    def advance(self, state: State, steps: int | Array) -> State:
        """The state after this many more steps, or at the end of the run. `grad` needs `steps` to be a Python int."""
        if not jnp.issubdtype(jnp.result_type(steps), jnp.integer):
            raise JbenchError(f"steps is a whole number, not {steps!r}. Round it.")
        if not isinstance(steps, int | np.integer):
            return State(state.key, self._programs.advance(state.key, self._floats, state.progress, steps))
        if steps < 0:
            raise JbenchError(f"A run only goes forward. Give 0 steps or more, not {steps}.")
        return State(state.key, self._programs.advance_by(int(steps))(state.key, self._floats, state.progress))

    def finish(self, state: State) -> Fit:
        """The scores, the curves and the weights, as they are at this step."""
        return self._programs.finish(state.key, self._floats, state.progress)

    def fit(self, key: Array | int) -> Fit:
        """`finish(advance(init(key), steps))`, as one program."""
        return self._programs.fit(_as_key(key), self._floats)

    def data(self, key: Array | int) -> Splits:
        """The splits that this key or seed trains and is scored on. `track.data(key)` gives other ones."""
        splits = self._programs.draw(_as_key(key)).splits
        return Splits(*(split if callable(split) else rows(split, slice(None)) for split in splits))


@dataclass(frozen=True)
class _Run:
    """All that shapes a run's programs."""

    track: Track
    arm: Arm
    identity: Hashable
    statics: Setting = field(compare=False)


class _Programs:
    """The methods of `Training` as compiled functions, which first take a key and the traced floats."""

    def __init__(self, run: _Run) -> None:
        self._run, self.draw = run, Jitted(partial(batches.draw, run.track))
        self.init = self._jitted(_init)
        self.advance, self.finish = self._jitted(Training.advance), self._jitted(Training.finish)
        self.advance_by = lru_cache(32)(lambda steps: self._jitted(partial(Training.advance, steps=steps)))
        self.fit = self._jitted(lambda run: run.finish(run.advance(_init(run), run.budget.steps)))

    def steps(self) -> int:
        return batches.budget_of(self._run.track, jax.eval_shape(self.draw, jax.random.key(0)).splits).steps

    def _jitted(self, method: Callable[..., Any]) -> Jitted:
        def of_key(key: Array, floats: Setting, *arguments: Any) -> Any:
            track, drawn = self._run.track, self.draw(key)
            recipe = loop.build(track, self._run.arm, floats | self._run.statics, key, drawn)
            return method(Training(track, recipe, key, drawn, watches_all=True), *arguments)

        return Jitted(where_on_cpu(with_finite_roots(of_key)))


_programs = lru_cache(16)(_Programs)


def _init(run: Training) -> Progress:
    # Callers vmap this, and a vmapped orthogonal initialiser is a batched QR.
    return run.init(unbatchable_lapack(run.start)())


def _as_key(seed: Any) -> Array:
    if isinstance(seed, int | np.integer):
        return batches.key_of(int(seed))
    dtype, shape = getattr(seed, "dtype", float), jnp.shape(seed)
    if shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return seed
    if shape == () and jnp.issubdtype(dtype, jnp.integer):
        return jax.random.key(seed)
    if shape == (2,) and dtype == jnp.uint32:
        return jax.random.wrap_key_data(seed)
    raise JbenchError(f"A run takes one JAX key or one whole-number seed, not {seed!r}. For several, use jax.vmap.")
