"""A pure JAX training function as an arm, and the evaluator that trains it under `vmap`."""

import hashlib
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array
from numpy.typing import NDArray

from jbench.core.tuning import Run, as_run, weak
from jbench.errors import JbenchError
from jbench.execution.batched import BatchedEvaluator
from jbench.execution.evaluator import ArmFacts, Evaluator, Progress, Runs, TaskFacts
from jbench.execution.plans import Plan
from jbench.execution.resources import Resources, evaluator_for, script_track
from jbench.execution.segments import Segments
from jbench.execution.sources import blame_a_traced_float, is_key, size_of, watch_global_randomness
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, as_axes, is_number
from jbench.spec.idea import AnyTrack
from jbench.spec.predictions import Probe
from jbench.spec.script import Script, ScriptTrack
from jbench.training import precision
from jbench.training.batches import SEED, key_from, words_of
from jbench.training.measuring import measure
from jbench.training.model import Static
from jbench.xla import jaxprs
from jbench.xla.programs import Chunking, Program
from jbench.xla.tracing import Jitted

_PROBE = 0x6A650000  # Folded into a seed's key for its probes, and too large for the function to split off itself.
_CURVE_POINTS = 200
_LARGEST_OUTPUTS = 2**31 - 2**20  # The bytes of one run's, which NumPy holds as one record.
# On a CPU, runs share a chunk while their largest arrays have fewer elements than this.
_CHUNKS = {2**17: 16, 2**20: 4}


@dataclass(frozen=True, eq=False)
class Pure(Script):
    """A pure JAX function that trains once, with its search space. Made by `@pure`.

    Attributes:
        build: `build(key, **setting)`.
        batched: Whether its runs go under `vmap` and over the devices.

    Examples:
        >>> import jax, jbench as jb
        >>> jb.pure(lambda key, budget: jax.random.normal(key) / budget).given
        ['budget']
    """

    _: KW_ONLY
    batched: bool = True

    def _check_seed(self) -> None:
        first = next(iter(inspect.signature(self.build).parameters), None)
        if first is None or first in (*self.space, "budget", "track"):
            raise JbenchError(f"{self.name} takes no key. Make that its first parameter, and draw all from it.")

    def _names(self) -> dict[str, bool]:
        key = next(iter(inspect.signature(self.build).parameters))
        return {name: needed for name, needed in super()._names().items() if name != key}


def pure(function: Callable[..., Any] | None = None, /, *, name: str = "", batched: bool = True, **space: Any) -> Any:
    """Declare a pure JAX function `train(key, **setting)` as an arm: `@pure(lr=log_range(1e-4, 1e-1))`.

    It returns a dict with "validation" and "test", or one score: a number, or a dict with "score". All else in the
    dict is its outputs, of which "train_curve" and "validation_curve" are drawn. Seed `n` is `jax.random.key(n)`. It
    may also name `budget`, a multiple of its usual training, and `track`, the track's name, which are plain values.

    Args:
        function: The function, where `pure` is not used as a decorator.
        name: What reports call it. By default the function's name.
        batched: With False, runs train one at a time and the devices are left to the function, as for a model that is
            sharded over a mesh of its own.
        **space: The axes, as for `arm`: floats are traced, and each other value compiles apart.

    Returns:
        A decorator that gives the arm, or the arm itself if the function was passed.

    Examples:
        >>> import jax, jax.numpy as jnp, jbench as jb
        >>> @jb.pure(lr=jb.log_range(1e-4, 1e-1))
        ... def mine(key, lr):
        ...     return jnp.log10(lr / 0.01) ** 2 + 0.1 * jax.random.normal(key)
        >>> mine.tuned
        ['lr']
    """

    def declare(function: Callable[..., Any]) -> Pure:
        if not callable(function) or isinstance(function, Arm):
            raise JbenchError("jbench.pure takes a plain function, train(key, **setting).")
        label = name or getattr(getattr(function, "func", function), "__name__", "").strip("<>") or "pure"
        return Pure(function, as_axes(space), label=label, batched=batched)

    return declare if function is None else declare(function)


class PureRun(NamedTuple):
    """What a pure arm's probe sees of a finished run: its outputs, its setting, and a key of the seed's."""

    outputs: Any
    hp: Mapping[str, Any]
    key: Array


class TracedFunction:
    """A pure arm at one choice of its static values. Its Python runs once, and its jobs replay that trace."""

    steps = 1

    def __init__(self, arm: Pure, floats: Setting, statics: Setting, offered: Setting) -> None:
        self.arm, self.float_names, self.statics = arm, list(floats), statics
        self.inputs = (SEED, jax.ShapeDtypeStruct((len(floats),), np.float32))
        self.owns_devices = not arm.batched
        randomness = watch_global_randomness()
        trace = partial(_trace, {name: offered[name] for name in arm.given}, floats, statics)
        try:
            self.run = trace(arm, {})
        except JbenchError:
            raise
        except Exception as error:
            blame_a_traced_float(arm, floats, trace, error)
            if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or "Tracer" in str(error):
                raise JbenchError(
                    f"{arm.name} cannot be traced: it needs a plain value where it has one that follows from its key. "
                    "Keep to jax.numpy and lax.cond there, or declare it with jbench.script, which takes any Python."
                ) from error
            raise
        self.warnings = randomness(arm.name)
        self.has_one_score = self.run.outputs.test is None
        scores = 1 if self.has_one_score else 2
        if not any(self.run.uses(0)[:scores]):
            raise JbenchError(
                f"The score of {arm.name} does not depend on its key, so its seeds would be copies of one run. "
                "Draw the first weights, the data or the batches from that key."
            )
        self.unused = [name for i, name in enumerate(floats, start=1) if not any(self.run.uses(i)[:scores])]

    def fixed_chunk(self, plan: Plan) -> int | None:
        if self.owns_devices:
            return 1
        if plan.chunk or plan.wide:
            return plan.chunk
        return next((chunk for most, chunk in _CHUNKS.items() if self._largest_array < most), 1)

    @cached_property
    def _largest_array(self) -> int:
        return jaxprs.largest_array(self.run.jaxpr)


def _trace(given: Setting, floats: Setting, statics: Setting, arm: Arm, fixed: Setting) -> Program:
    """From a seed and each float to a `Run`. The floats in `fixed` stay Python's."""

    def train(seed: Array, *values: Array) -> Run:
        traced = {name: weak(value) for name, value in zip(floats, values, strict=True)}
        run = as_run(arm.build(key_from(seed), **traced | statics | fixed | given))
        return run._replace(outputs=jax.tree.map(_as_leaf, run.outputs))

    return Program(train, SEED, *[jax.ShapeDtypeStruct((), np.float32)] * len(floats))


class FunctionJob:
    """A run's "scores", its "probes", or its outputs as "weights". The compiler drops what a job does not return."""

    trains, is_segmented = True, False

    def __init__(self, arm: TracedFunction, kind: str, probes: Sequence[Probe]) -> None:
        self.arm, self.kind = arm, kind

        def compute(seed: Array, floats: Array) -> Any:
            run = arm.run(seed, *floats)
            if kind == "scores":
                return _scores(run)
            if kind == "weights":
                return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, run.outputs)
            setting = dict(zip(arm.float_names, floats, strict=True)) | arm.statics
            seen = PureRun(_released(run.outputs), setting, jax.random.fold_in(key_from(seed), _PROBE))
            # jbench sees no model before training, so that value is missing.
            return jax.tree.map(lambda trained: jnp.stack([jnp.nan, trained]), measure(probes, seen))

        self.program = Program(compute, *arm.inputs)
        self.outputs = self.program.outputs

    @property
    def digest(self) -> str | None:
        return self.program.digest

    def compile(self, chunking: Chunking, wide: bool) -> "CompiledFunction":
        return CompiledFunction(self, chunking)

    @cached_property
    def alone(self) -> Jitted:
        """One run, on whichever devices the function's own shardings name."""
        return Jitted(self.program)


class CompiledFunction:
    def __init__(self, job: FunctionJob, chunking: Chunking) -> None:
        self.job, self.chunking = job, chunking
        self._compiled = None if job.arm.owns_devices else job.program.compile(chunking, (True, True))

    def __call__(self, seeds: NDArray[Any], floats: NDArray[Any], segments: Segments) -> Any:
        if self._compiled:
            return self._compiled(words_of(seeds), floats)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], self.job.alone(words_of(seeds)[0], floats[0]))

    def memory(self) -> int:
        if self._compiled:
            return self._compiled.memory()
        self.job.alone.compile(*(np.zeros(each.shape, each.dtype) for each in self.job.arm.inputs))
        return 0


class PureEvaluator(BatchedEvaluator[TracedFunction]):
    """Trains pure arms on one track, at a multiple of their usual budget. `usual` is the evaluator at 1."""

    protocol = "independent"

    def __init__(
        self,
        track: ScriptTrack,
        resources: Resources,
        progress: Progress | None = None,
        budget: float = 1.0,
        usual: "PureEvaluator | None" = None,
    ) -> None:
        super().__init__(track.lower_is_better, resources.plan, resources.store(), progress, resources.checkpoint)
        self.track, self.budget, self._resources, self._usual = track, budget, resources, usual or self
        self._scores_are_equal: dict[Any, bool] = {}

    def prepare(self, arm: Arm, probes: Sequence[Probe] = ()) -> None:
        if along := [probe.name for probe in probes if probe.along]:
            raise JbenchError(f"jbench sees a pure arm only once it is trained. Remove along=True from {along[0]}.")
        traced = [self.traced(arm, setting) for setting in arm.combinations()]
        static = [name for name, axis in arm.choices.items() if not axis.traced]
        # A static value may rightly switch off the code that reads a float.
        unused = [] if static else traced[0].unused
        digests = {self.job(each, "scores").digest for each in traced}
        if len(digests) == 1 and None not in digests:
            unused = unused or [name for name in static if name in arm.tuned]
        if unused:
            raise JbenchError(
                f"The score of {arm.name} does not depend on {unused[0]}, so tuning it would do nothing. "
                "Pass it on to the training, or remove that axis."
            )
        if self.budget != 1 and None not in digests and self.fingerprint(arm) == self._usual.fingerprint(arm):
            if not 0.5 < self.budget < 2:
                raise JbenchError(f"{arm.name} trains alike at budget={self.budget:g}. Multiply its steps by budget.")
            self._usual.at_budget(2).prepare(arm)  # So small a change may round to the same steps.
        super().prepare(arm, probes)

    def fingerprint(self, arm: Arm, probes: Sequence[Probe] = ()) -> str:
        disguise = _pure(arm).factors, _pure(arm).reseed
        return hashlib.sha256(repr((super().fingerprint(arm, probes), disguise)).encode()).hexdigest()

    def has_one_score(self, arm: Arm) -> bool:
        """Also where its two scores have been the same number in every run."""
        return self.traced(arm, arm.middle()).has_one_score or self._scores_are_equal.get(arm.build, False)

    def at_budget(self, multiple: float) -> "PureEvaluator":
        if not (is_number(multiple) and 0 < multiple < math.inf):
            raise JbenchError(f"A budget is a multiple above 0, such as 0.5 or 2, and not {multiple!r}.")
        return PureEvaluator(self.track, self._resources, self.progress, self.budget * multiple, self._usual)

    def weights(self, arm: Arm, runs: Runs) -> Any:
        """Each run's outputs, stacked."""
        shapes = [self.traced(arm, setting).run.outputs.outputs for setting, _ in runs]
        if any(each != shapes[0] for each in shapes):
            raise JbenchError(f"The seeds of {arm.name} picked settings whose outputs differ in shape. Fix that axis.")
        size, free = size_of(shapes[0]), psutil.virtual_memory().available
        if size > _LARGEST_OUTPUTS or 3 * size * len(runs) > free:  # They are copied twice on their way.
            raise JbenchError(
                f"The outputs of {arm.name} take {size / 2**30:,.2f} GiB a seed, which is too much memory for "
                f"{len(runs):,} seeds. Return less, or call {arm.name}(jax.random.key(seed), ...) for one seed."
            )
        if not jax.tree.leaves(shapes[0]):
            return _released(shapes[0])

        def as_returned(shape: Any, stacked: Any) -> Any:
            if not is_key(shape):
                return stacked
            return jax.random.wrap_key_data(stacked, impl=jax.random.key_impl(jnp.zeros((), shape.dtype)))

        return _released(jax.tree.map(as_returned, shapes[0], super().weights(arm, runs)))

    def task_facts(self) -> TaskFacts:
        track = self.track
        return TaskFacts(
            name=track.name, metric=track.metric, notes=track.notes, warnings=track.warnings, **self._machine()
        )

    def arm_facts(self, arm: Arm, setting: Mapping[str, Any]) -> ArmFacts:
        traced = self.traced(arm, setting)
        unused = [f"The score of {arm.name} does not depend on {name}." for name in traced.unused if name in arm.tuned]
        return ArmFacts(
            chunk=self.chunk(traced),
            can_be_stored=self.job(traced, "scores").digest is not None,
            warnings=[*traced.warnings, *unused],
        )

    def _trace(self, arm: Arm, floats: Setting, statics: Setting) -> TracedFunction:
        if self.budget != 1 and "budget" not in arm.given:
            raise JbenchError(
                f"{arm.name} takes no budget, so it cannot train for longer or shorter. Add a parameter named budget: "
                "a multiple of its usual training, which may be a fraction."
            )
        with precision.at(self.track.precision):
            return TracedFunction(_pure(arm), floats, statics, {"budget": self.budget, "track": self.track.name})

    def _job(self, traced: TracedFunction, kind: str, probes: tuple[Probe, ...]) -> FunctionJob:
        return FunctionJob(traced, kind, probes)

    def _keep_scores(self, traced: TracedFunction, seed: int, outputs: dict[str, Any]) -> None:
        are_equal = np.array_equal(outputs["validation"], outputs["test"], equal_nan=True)
        self._scores_are_equal[traced.arm.build] = are_equal and self._scores_are_equal.get(traced.arm.build, True)

    def _identity(self, arm: Arm) -> Hashable:
        return arm.build, _pure(arm).batched

    def _compute(self, arm: Arm, runs: Runs, kind: str, probes: tuple[Probe, ...] = ()) -> tuple[Any, NDArray[Any]]:
        """A placebo's disguise is applied to its runs here, so that all placebos share the baseline's program."""
        own = _pure(arm)
        if own.factors or own.reseed:
            runs = [(own.undisguised(setting), own.seed_for(seed)) for setting, seed in runs]
        return super()._compute(replace(own, factors={}, reseed=0), runs, kind, probes)


@evaluator_for.register(Pure)
def _for_pure_arms(arm: Pure, track: AnyTrack, resources: Resources, progress: Progress | None = None) -> Evaluator:
    resources.refuse_jobs(f"{arm.name} is a pure JAX function")
    return PureEvaluator(script_track(track, arm), resources, progress)


def _pure(arm: Arm) -> Pure:
    if not isinstance(arm, Pure):
        raise JbenchError(f"{arm.name} is up against a pure arm, so it must be one too. Declare it with @jbench.pure.")
    return arm


def _scores(run: Run) -> dict[str, Array]:
    """What is kept of every trial. It has diverged if either score is not finite."""
    scores = {"validation": run.validation, "test": run.validation if run.test is None else run.test}
    is_sound = jnp.isfinite(scores["validation"]) & jnp.isfinite(scores["test"])
    kept = {name: jnp.where(is_sound, score, jnp.nan) for name, score in scores.items()}
    for name in ("train_curve", "validation_curve"):
        curve = jnp.asarray(run.outputs.get(name, ()), jnp.float32)
        if curve.ndim != 1:
            raise JbenchError(f"A run's {name} has one number for each point, and this has the shape {curve.shape}.")
        stretch = math.ceil(len(curve) / _CURVE_POINTS) or 1  # A long curve is kept as the means of its stretches.
        kept[name] = curve[len(curve) % stretch :].reshape(len(curve) // stretch, stretch).mean(axis=1)
    return kept


def _as_leaf(output: Any) -> Any:
    """What is no number, such as an Equinox module's activation, passes through a program untraced."""
    return output if hasattr(output, "dtype") or is_number(output) else Static(output)


def _released(outputs: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda node: node.value if is_static(node) else node, outputs, is_leaf=is_static)
