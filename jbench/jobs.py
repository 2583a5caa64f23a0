"""What a sweep can compute for a run, each as a short pipeline of programs."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jbench import training
from jbench.axes import Setting
from jbench.errors import JbenchError
from jbench.jaxprs import flops
from jbench.measuring import measure
from jbench.network import Net
from jbench.predictions import Probe
from jbench.programs import Compiled, Layout, Program
from jbench.scoring import constant_score
from jbench.specs import Arm, Track, count

MAX_SEED_BYTES = 16 << 30
_SEED = jax.ShapeDtypeStruct((2,), np.uint32)
Call = Callable[[NDArray[Any], NDArray[Any]], Any]


def key_of(seed: int) -> Array:
    """A seed's key. Below 2**32 it is `jax.random.key(seed)`."""
    return _key(_words(np.array([seed]))[0])


def size_of(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def _words(seeds: NDArray[Any]) -> NDArray[np.uint32]:
    return np.stack([seeds >> 32, seeds & 0xFFFFFFFF], -1).astype(np.uint32)


def _key(words: Any) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


class Source:
    """A track's data, in two parts: the arrays that are each seed's own, and those that all seeds share."""

    def __init__(self, track: Track) -> None:
        self.track = track
        self.draw = Program(lambda seed: training.draw(track, _key(seed)), _SEED)
        self.shapes: training.Drawn = self.draw.outputs
        if (size := size_of(self.shapes)) > MAX_SEED_BYTES:
            raise JbenchError(
                f"One seed's data and batch order take {size / 2**30:,.1f} GiB, and the limit is "
                f"{MAX_SEED_BYTES >> 30} GiB. Use fewer examples or epochs."
            )
        self.steps = training.steps(track, count(self.shapes.splits.train))
        self._varies = self.draw.uses(0)
        self.same_data = not any(self._varies[:-1])
        self.own = Program(lambda seed: self._part(self.draw(seed), own=True), _SEED)
        self.shared_shapes = self._part(self.shapes, own=False)
        self._shared: dict[tuple[Any, ...], list[Array]] = {}

    def shared(self, layout: Layout) -> list[Array]:
        if self.shared_shapes and layout.devices not in self._shared:
            program = Program(lambda seed: self._part(self.draw(seed), own=False), _SEED)
            arrays = program.compile(Layout(1, layout.devices[:1]), [True])(np.zeros((1, 2), np.uint32))
            self._shared[layout.devices] = jax.device_put([np.asarray(a)[0] for a in arrays], layout.sharding(False))
        return self._shared.get(layout.devices, [])

    def join(self, own: list[Array], shared: list[Array]) -> training.Drawn:
        parts = {True: iter(own), False: iter(shared)}
        return jax.tree.unflatten(jax.tree.structure(self.shapes), [next(parts[varies]) for varies in self._varies])

    def _part(self, drawn: training.Drawn, own: bool) -> list[Any]:
        return [leaf for leaf, varies in zip(jax.tree.leaves(drawn), self._varies, strict=True) if varies == own]


class Trainer:
    """One arm at one choice of its static values. Its programs take `(seed, floats, own, shared, ...)`."""

    def __init__(self, source: Source, arm: Arm, floats: Setting, statics: Setting) -> None:
        self.source, self.track, self.arm, self.names, self.statics = source, source.track, arm, list(floats), statics
        self.inputs = (
            _SEED,
            jax.ShapeDtypeStruct((len(floats),), np.float32),
            source.own.outputs,
            source.shared_shapes,
        )
        try:
            self.start, self.train = self._trace()
        except Exception as error:
            self._blame_tracing(floats, error)
            raise
        self.per_seed_weights = not any(self.start.uses(1))
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self.start.outputs["params"]))
        self.flops = flops(self.train.closed.jaxpr)

    def stage(self, function: Callable[..., Any], *more: Any) -> Program:
        """`function(recipe, hp, key, drawn, *more)` as a program."""

        def staged(seed: Array, floats: Array, own: Any, shared: Any, *more: Any) -> Any:
            key, drawn = _key(seed), self.source.join(own, shared)
            hp = dict(zip(self.names, floats, strict=True)) | self.statics
            return function(training.build(self.track, self.arm, hp, key, drawn), hp, key, drawn, *more)

        return Program(staged, *self.inputs, *more)

    def probing(self, probes: Sequence[Probe]) -> Program:
        return self.stage(partial(measure, probes, self.track), self.start.outputs, self.train.outputs[1])

    def constant(self) -> Program:
        """The constant predictor's score. The model only lends it the shape of a prediction."""
        variables = self.start.outputs
        like = self.stage(lambda r, _, key, d, v: Net(r.model, v, key)(d.splits.test[0]), variables).outputs
        return Program(
            lambda _, __, own, shared: {"test": constant_score(self.track, self.source.join(own, shared).splits, like)},
            *self.inputs,
        )

    @cached_property
    def seed_start(self) -> Program:
        """`start` without the floats, so that arms with the same model share one compilation."""
        seed, floats, *data = self.inputs
        return Program(lambda seed, *data: self.start(seed, jnp.ones(floats.shape, floats.dtype), *data), seed, *data)

    def _trace(self) -> tuple[Program, Program]:
        def train(recipe: Any, _: Setting, key: Array, drawn: training.Drawn, variables: Any) -> Any:
            fit = training.train(self.track, recipe, key, drawn, variables)
            scores = {"validation": fit.validation, "test": fit.test, "curve": fit.train_curve.astype(jnp.float32)}
            marks = [jnp.abs(w + 1).sum(dtype=jnp.float32) for w in jax.tree.leaves(variables["params"])]
            return {**scores, "start": jnp.stack(marks)}, (fit.variables, fit.opt_state)

        start = self.stage(lambda recipe, _, key, drawn: training.start(self.track, recipe, key, drawn))
        return start, self.stage(train, start.outputs)

    def _blame_tracing(self, floats: Setting, error: Exception) -> None:
        """Raise a plainer error if the run traces once a float is a Python number."""
        given = self.statics
        for names in [*([name] for name in floats), list(floats)]:
            self.statics = given | {name: floats[name] for name in names}
            try:
                self._trace()
            except Exception:
                continue
            raise JbenchError(
                f"{' and '.join(names)} cannot be traced: the code needs a plain number there. "
                f"Declare the axis as {names[0]}=jbench.static([...]), which compiles once for each value."
                + " For a schedule, build it with a peak of 1 and pass lambda t: lr * schedule(t)."
                * (names == ["lr"])
            ) from error


class Job:
    """A pipeline that ends in a pytree of small arrays for each run.

    `kind` is "scores", "weights", "probes" (`last` sees the trained model) or "data" (`last` sees the data alone).
    """

    def __init__(self, trainer: Trainer, kind: str, last: Program | None = None) -> None:
        self.trainer, self.kind, self.last = trainer, kind, last
        self.trains = kind != "data"
        self.outputs = last.outputs if last else self._of_training(trainer.train.outputs)

    @cached_property
    def digest(self) -> str | None:
        trainer = self.trainer
        programs = [trainer.source.draw, *[trainer.start, trainer.train] * self.trains, self.last]
        digests = [program.digest for program in programs if program]
        return None if None in digests else hashlib.sha256(repr((self.kind, digests)).encode()).hexdigest()

    def compile(self, layout: Layout, wide: bool) -> tuple[Call, list[Compiled]]:
        """`call(seeds, floats)` for one layout's runs, and the programs that it uses."""
        trainer, source = self.trainer, self.trainer.source
        each = (True, True, True, False)
        train = trainer.train.compile(layout, (*each, True)) if self.trains else None
        last = self.last.compile(layout, (*each, *[True, True] * self.trains)) if self.last else None
        once = self.trains and trainer.per_seed_weights and not wide
        start = trainer.start.compile(layout, each) if self.trains and not once else None
        draw = source.own.compile(layout, [True]) if wide else None
        of_seeds, small = (None, []) if wide else self._once_a_seed(layout, once)
        shared = source.shared(layout)

        def call(seeds: NDArray[Any], floats: NDArray[Any]) -> Any:
            words = _words(seeds)
            own, variables = of_seeds(seeds) if of_seeds else (draw and draw(words), None)
            inputs = (words, floats, own, shared)
            if train is None:
                return last and last(*inputs)
            variables = start(*inputs) if start else variables
            trained = train(*inputs, variables)
            return last(*inputs, variables, trained[1]) if last else self._of_training(trained)

        return call, [each for each in (*small, draw, start, train, last) if each]

    def _of_training(self, trained: tuple[Any, Any]) -> Any:
        return trained[1][0] if self.kind == "weights" else trained[0]

    def _once_a_seed(self, layout: Layout, weights: bool) -> tuple[Callable[..., Any], list[Compiled | None]]:
        """A seed's data, order and weights serve all its trials, and cost a fifth of a small run to make."""
        source, one = self.trainer.source, Layout(1, layout.devices[:1])
        draw, shared = source.own.compile(one, [True], hasty=True), source.shared(one)
        start = self.trainer.seed_start.compile(one, (True, True, False), hasty=True) if weights else None

        @lru_cache(maxsize=8)
        def of_seed(seed: int) -> Any:
            words = _words(np.array([seed]))
            own = draw(words)
            return jax.tree.map(np.asarray, (own, start(words, own, shared) if start else None))

        def of_seeds(seeds: NDArray[Any]) -> Any:
            return jax.tree.map(lambda *parts: np.concatenate(parts), *map(of_seed, seeds.tolist()))

        return of_seeds, [draw, start]
