"""An arm on a track, traced into the programs that start, advance, finish and probe a run."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbench.errors import ModelWarning, Serious
from jbench.execution.plans import Plan
from jbench.execution.sources import Source, blame_a_traced_float, watch_global_randomness
from jbench.spec.arm import Arm, Recipe
from jbench.spec.axes import Setting
from jbench.spec.predictions import Probe
from jbench.spec.track import rows
from jbench.training import loop, optimizers, schedules
from jbench.training.batches import SEED, STEP, Drawn, key_from
from jbench.training.constant import constant_score
from jbench.training.measuring import measure_at
from jbench.training.model import Variables
from jbench.training.network import Net
from jbench.xla.jaxprs import flops
from jbench.xla.programs import Program, alike_in_all_runs
from jbench.xla.tracing import Traced, trace

# Which of the inputs of every program differ between runs: the seed, the floats, its own data, and the shared data.
PER_RUN = (True, True, True, False)
# A run that takes about a second is cut into segments. The rule never looks at the clock, so scores cannot either.
_LONG_STEPS, _LONG_FLOPS = 2000, 5e10


class _Parts(NamedTuple):
    """A run's first state, and its traced functions of a state."""

    state: loop.Progress
    advance: Traced
    finish: Traced
    scored: Traced


class _Context(NamedTuple):
    recipe: Recipe
    setting: Setting
    key: Array
    drawn: Drawn


class TracedArm:
    """One arm at one choice of its static values. All its programs first take the inputs that `PER_RUN` names.

    The user's code is traced for `start`, and once more for the run. The other programs replay that trace.
    """

    owns_devices = False

    def __init__(self, source: Source, arm: Arm, floats: Setting, statics: Setting) -> None:
        self.source, self.track, self.arm = source, source.track, arm
        self.float_names, self.statics = list(floats), statics
        values = jax.ShapeDtypeStruct((len(floats),), np.float32)
        self.inputs = (SEED, values, source.own.outputs, source.data.shared_shapes)
        self.notes: list[str] = []
        self.has_schedule = False
        randomness = watch_global_randomness()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ModelWarning)
                self.start, self._parts = self._trace()
        except Exception as error:
            blame_a_traced_float(arm, floats, partial(self._trace_with, statics), error)
            raise
        self.warnings = randomness(arm.name)
        for each in caught:
            if each.category is ModelWarning:
                self.warnings.append(Serious(each.message))
            else:
                warnings.showwarning(each.message, each.category, each.filename, each.lineno)
        self.warnings = list(dict.fromkeys(self.warnings))
        self.whole = self._replaying(self._whole)
        self.state = self.whole.outputs[1]
        self.has_weights_per_seed = not any(self.start.uses(1))
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self.start.outputs["params"]))
        self.flops = flops(self.whole.jaxpr)
        self.steps = source.budget.steps
        self.is_long = self.steps >= _LONG_STEPS or self.flops >= _LONG_FLOPS

    def fixed_chunk(self, plan: Plan) -> int | None:
        return plan.fixed_chunk(self.flops / self.steps, self.source.bytes_per_seed)

    @cached_property
    def seed_start(self) -> Program:
        """`start` without the floats, so that arms with the same model share one compilation."""
        seed, floats, *data = self.inputs
        return Program(lambda seed, *data: self.start(seed, jnp.ones(floats.shape, floats.dtype), *data), seed, *data)

    @cached_property
    def init(self) -> Program:
        """From the first weights to the first state."""
        return self._replaying(lambda parts, _: parts.state)

    @cached_property
    def advance(self) -> Program:
        """From a state and a number of steps to a later state, for one run at a time."""
        return self._replaying(lambda parts, _, state, steps: parts.advance(state, steps), self.state, STEP)

    @cached_property
    def advance_together(self) -> Program:
        """`advance` for a vmap. Step counters stay plain numbers, as they are in `whole`."""
        varies = self.whole.varies_by_run((*PER_RUN, True))[1]

        def advance(parts: _Parts, _: Variables, state: loop.Progress, steps: Array) -> Any:
            state = jax.tree.map(lambda leaf, own: leaf if own else alike_in_all_runs(leaf), state, varies)
            return parts.advance(state, steps)

        return self._replaying(advance, self.state, STEP)

    @cached_property
    def finish(self) -> Program:
        """From the last state to the scores."""
        return self._replaying(_scores, self.state)

    @cached_property
    def weights(self) -> Program:
        """From a state to the variables that are scored."""
        return self._replaying(lambda parts, _, state: parts.scored(state), self.state)

    def measuring(self, probes: Sequence[Probe]) -> Program:
        """From a state to each probe's values."""

        def of_state(*arguments: Any) -> Any:
            *inputs, initial, state = arguments
            # Before the first step an optimizer's own weights may not exist yet.
            is_untrained = state.learner.step == 0
            variables = jax.tree.map(partial(jnp.where, is_untrained), initial, self.weights(*arguments))
            learner = state.learner
            return measure_at(probes, self.track, *self._context(*inputs), variables, learner.opt_state, learner.step)

        return Program(of_state, *self.inputs, self.start.outputs, self.state)

    def constant(self) -> Program:
        """The constant predictor's score. The model only lends it the shape of a prediction."""

        def predict(context: _Context, variables: Variables) -> Any:
            x = rows(context.drawn.splits.test[0], slice(self.track.batch_size))
            return Net(context.recipe.model, variables, context.key)(x)

        def score(seed: Array, _: Array, own: Any, shared: Any) -> dict[str, Array]:
            return {"test": constant_score(self.track, self.source.join(own, shared).splits, key_from(seed), like)}

        like = self._staging(predict, self.start.outputs).outputs
        return Program(score, *self.inputs)

    def _trace(self) -> tuple[Program, Program]:
        start = self._staging(lambda context: self._training(context).start())
        return start, self._staging(self._trace_run, start.outputs)

    def _trace_with(self, statics: Setting, arm: Arm, fixed: Setting) -> None:
        self.arm, self.statics = arm, statics | fixed
        self._trace()

    def _training(self, context: _Context) -> loop.Training:
        return loop.Training(self.track, context.recipe, context.key, context.drawn)

    def _trace_run(self, context: _Context, variables: Variables) -> _Parts:
        self.notes = optimizers.notes(context.recipe, variables["params"])
        self.has_schedule = context.recipe.schedule is not None
        training = self._training(context)
        state = training.init(variables)
        advance = trace(training.advance, state, STEP)

        def finish(state: loop.Progress) -> dict[str, Array]:
            fit = training.finish(state)
            validation_curve = jnp.zeros(0) if fit.validation_curve is None else fit.validation_curve
            curves = {"train_curve": fit.train_curve, "validation_curve": validation_curve}
            scores = {"validation": fit.validation, "test": fit.test, **jax.tree.map(jnp.float32, curves)}
            return scores | {"schedule_steps": schedules.steps_counted(self.arm, fit.opt_state)}

        scored = trace(lambda state: training.scored(state.learner).variables, state)
        return _Parts(state, advance, trace(finish, state), scored)

    def _whole(self, parts: _Parts, variables: Variables) -> tuple[dict[str, Array], loop.Progress]:
        state = parts.advance(parts.state, jnp.asarray(self.source.budget.steps, jnp.int32))
        return _scores(parts, variables, state), state

    def _context(self, seed: Array, floats: Array, own: Any, shared: Any) -> _Context:
        key, drawn = key_from(seed), self.source.join(own, shared)
        setting = dict(zip(self.float_names, floats, strict=True)) | self.statics
        return _Context(loop.build(self.track, self.arm, setting, key, drawn), setting, key, drawn)

    def _staging(self, function: Callable[..., Any], *more: Any) -> Program:
        """`function(context, *more)` as a program."""
        n = len(self.inputs)
        return Program(lambda *given: function(self._context(*given[:n]), *given[n:]), *self.inputs, *more)

    def _replaying(self, function: Callable[..., Any], *more: Any) -> Program:
        """`function(parts, first weights, *more)` as a program."""
        n = len(self.inputs)

        def replay(*given: Any) -> Any:
            return function(self._parts(*given[: n + 1]), *given[n:])

        return Program(replay, *self.inputs, self.start.outputs, *more)


def _scores(parts: _Parts, initial: Variables, state: loop.Progress) -> dict[str, Array]:
    """What is kept of a run: its scores, its curves, and a checksum of each array of its first weights."""
    checksums = [jnp.abs(w + 1).sum(dtype=jnp.float32) for w in jax.tree.leaves(initial["params"])]
    return {**parts.finish(state), "start": jnp.stack(checksums)}
