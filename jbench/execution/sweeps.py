"""The evaluator for recipes: jbench's own training loop, on a `Track`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError, Serious
from jbench.execution.batched import BatchedEvaluator
from jbench.execution.evaluator import ArmFacts, Once, Progress, Runs, TaskFacts
from jbench.execution.jobs import Job
from jbench.execution.plans import Plan
from jbench.execution.sources import Source, TracedData, size_of
from jbench.execution.store import ResultStore
from jbench.execution.traced_arms import TracedArm
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting, identity, is_number
from jbench.spec.predictions import Probe
from jbench.spec.track import Splits, Track, count, rows
from jbench.training import loop, measuring, schedules
from jbench.training.trainer import Trainer

_LARGEST_SPLITS_BYTES = 2**28


class Scores(NamedTuple):
    """What `sweep` gives, as arrays that lead with `[settings, seeds]`.

    Attributes:
        validation: The score on the validation split. That of a run that diverged is NaN.
        test: Likewise on the test split.
        train_curve: The mean training loss in each epoch, or between 20 to 39 points under a budget in steps.
        seconds: Each run's share of the time.

    Examples:
        >>> import jbench as jb
        >>> scores = jb.sweep("tabular", jb.adam, [{"lr": 0.003}, {"lr": 0.03}], range(8))
        >>> int(scores.validation.mean(axis=1).argmin())  # The better setting.
        1
    """

    validation: NDArray[Any]
    test: NDArray[Any]
    train_curve: NDArray[Any]
    seconds: NDArray[Any]


class JaxEvaluator(BatchedEvaluator[TracedArm]):
    """Trains recipes on one track. `data` is the track's, if another evaluator has traced it already."""

    trains_recipes = shows_progress = True

    def __init__(
        self,
        track: Track,
        plan: Plan | None = None,
        store: ResultStore | None = None,
        progress: Progress | None = None,
        checkpoint: float = 60.0,
        *,
        data: TracedData | None = None,
    ) -> None:
        super().__init__(track.lower_is_better, plan or Plan(), store, progress, checkpoint)
        self.track: Track = track
        self.source = Source(track, data or TracedData(track))
        # A checksum of each array of the first weights, for the lowest seed of each batch of runs.
        self._starts: dict[tuple[TracedArm, int], NDArray[Any]] = {}
        self._schedule_steps: dict[TracedArm, list[int]] = {}

    def once(self, arm: Arm, setting: Mapping[str, Any], seed: int, probes: Sequence[Probe] = ()) -> Once:
        self.traced(arm, setting)  # The same complaints as a full experiment would make.
        fit = Trainer(self.track, arm, setting).fit(seed)  # An experiment in epochs may keep no validation curve.
        result = {name: getattr(fit, name) for name in ("validation", "test", "train_curve", "validation_curve")}
        alone = JaxEvaluator(self.track, replace(self.plan, chunk=self.plan.chunk or 1), data=self.source.data)
        measured = alone.probe(arm, [(setting, seed)], probes) if probes else []
        return Once(result, measured=measured)

    def probe_steps(self, probe: Probe) -> Sequence[int]:
        return measuring.probe_steps(probe, self.source.budget)

    def constant(self, arm: Arm, runs: Runs) -> NDArray[Any]:
        return self._compute(arm, runs, "constant")[0]["test"]

    def at_budget(self, multiple: float) -> "JaxEvaluator":
        """A whole number of epochs stays a budget in epochs. Any other becomes the nearest number of steps."""
        if not (is_number(multiple) and 0 < multiple < math.inf):
            raise JbenchError(f"A budget is a multiple above 0, such as 0.5 or 2, and not {multiple!r}.")
        epochs = None if self.track.steps else multiple * (self.track.epochs or 0)
        if epochs and math.isclose(epochs, round(epochs)):
            track = replace(self.track, epochs=round(epochs))
        else:
            track = replace(self.track, steps=max(1, round(multiple * self.source.budget.steps)))
        checkpoint = self._dispatcher.checkpoint
        return JaxEvaluator(track, self.plan, self.store, self.progress, checkpoint, data=self.source.data)

    def task_facts(self) -> TaskFacts:
        track, data, budget = self.track, self.source.data, self.source.budget
        return TaskFacts(
            name=track.name,
            metric=track.metric_name,
            model=track.model_name or type(track.model).__name__,
            population="same" if data.is_same_for_all_seeds else "resplit" if track.fixed_rows else "fresh",
            notes=track.notes,
            warnings=[*track.warnings, *data.warnings],
            epochs=None if track.steps else track.epochs,
            steps=budget.steps,
            batch=track.batch_size,
            n_train=budget.n_train,
            n_validation=count(data.shapes.validation),
            n_test=count(data.shapes.test),
            curve_steps=budget.curve_steps,
            **self._machine("flax", "optax"),
        )

    def arm_facts(self, arm: Arm, setting: Mapping[str, Any]) -> ArmFacts:
        traced = self.traced(arm, setting)
        out_of_step = schedules.out_of_step(arm, self._schedule_steps.get(traced, []), traced.steps)
        return ArmFacts(
            parameters=traced.parameters,
            flops=float(traced.flops),
            chunk=self.chunk(traced),
            can_be_stored=self.job(traced, "scores").digest is not None,
            notes=traced.notes,
            warnings=[*traced.warnings, *self._unequal_terms(arm, traced), *out_of_step],
        )

    def splits(self, seed: int) -> Splits | None:
        shapes = self.source.data.shapes
        if (
            callable(shapes.train)
            or size_of(jax.eval_shape(partial(rows, index=slice(None)), shapes)) > _LARGEST_SPLITS_BYTES
        ):
            return None
        return self.data_of(seed)

    def data_of(self, seed: int) -> Splits:
        splits = self.source.splits(seed, self.plan.devices[0])
        return Splits(
            *(each if callable(each) else jax.tree.map(np.asarray, rows(each, slice(None))) for each in splits)
        )

    def same_start(self, first: Arm, first_runs: Runs, second: Arm, second_runs: Runs) -> bool | None:
        theirs, own = (
            self._starts.get((self.traced(arm, runs[0][0]), runs[0][1]))
            for arm, runs in ((first, first_runs), (second, second_runs))
        )
        if theirs is None or own is None:
            return None
        return bool(np.isclose(theirs[:, None], own, rtol=1e-6, atol=0).any(1).all())

    def _trace(self, arm: Arm, floats: Setting, statics: Setting) -> TracedArm:
        if not arm.has_recipe:
            raise JbenchError(f"{arm.name} brings its own training, so its opponent must too, on a jbench.ScriptTrack.")
        return TracedArm(self.source, arm, floats, statics)

    def _job(self, traced: TracedArm, kind: str, probes: tuple[Probe, ...]) -> Job:
        return Job(traced, kind, probes)

    def _identity(self, arm: Arm) -> Hashable:
        inherited = loop.ancestors(self.track, arm)
        return arm.identity, *((each.identity, identity(each.split(each.middle()))) for each in inherited)

    def _keep_scores(self, traced: TracedArm, seed: int, outputs: dict[str, Any]) -> None:
        self._starts[traced, seed] = outputs.pop("start")[0].copy()
        # A run that diverged may have skipped its updates.
        if len(counted := outputs.pop("schedule_steps")[np.isfinite(outputs["test"])]):
            self._schedule_steps[traced] = np.quantile(counted, 0.5, axis=0, method="nearest").tolist()

    def _unequal_terms(self, arm: Arm, traced: TracedArm) -> list[str]:
        """Warnings where the arm and its baseline differ by more than the idea."""
        baseline = arm.baseline
        if baseline is None or baseline.build is arm.build:
            return []
        if "optimizer" in arm.inherits and baseline.ranges and not arm.ranges:
            return [
                Serious(
                    f"{arm.name} takes the baseline's optimizer and tunes no range, so it runs at the middle of the "
                    f"baseline's {' and '.join(baseline.ranges)}. Add that axis to its @arm."
                )
            ]
        if not arm.inherits and not traced.has_schedule and self.traced(baseline, baseline.middle()).has_schedule:
            return [
                Serious(
                    f"The baseline's learning rate follows a schedule, which {arm.name} does not take, so the verdict "
                    "may be about the schedule. To inherit it, name optimizer or schedule among its function's "
                    "arguments."
                )
            ]
        return []


def sweep(evaluator: JaxEvaluator, arm: Arm, settings: Sequence[Mapping[str, Any]], seeds: Sequence[int]) -> Scores:
    """Every setting on every seed."""
    if isinstance(settings, Mapping) or isinstance(seeds, Integral) or not len(settings) or not len(seeds):
        raise JbenchError("A sweep takes a list of settings (dicts) and a list of seeds (ints), neither empty.")
    seeds = np.asarray(seeds).tolist()
    results = evaluator.evaluate(arm, [(setting, seed) for setting in settings for seed in seeds])
    scores = (results.validation, results.test, results.train_curve, results.seconds)
    return Scores(*(array.reshape(len(settings), len(seeds), *array.shape[1:]) for array in scores))
