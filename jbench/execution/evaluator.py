"""The seam between the protocol and whatever trains: JAX, a user's script, or runs that are already finished."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jbench.errors import InvalidExperiment, JbenchError
from jbench.spec.arm import Arm
from jbench.spec.predictions import Probe
from jbench.spec.track import Splits

# Each run is a setting and a seed.
Runs = Sequence[tuple[Mapping[str, Any], int]]
# Called with a stage's name, the runs done and the runs in all. A run in progress counts as a fraction.
Progress = Callable[[str, float, int], None]
# For each probe, its values by name, each as `[runs, times]`: untrained first and trained last.
Measured = list[dict[str, NDArray[Any]]]


def no_progress(stage: str, done: float, total: int) -> None:
    """Show nothing."""


@dataclass(frozen=True)
class Results:
    """What runs gave, as arrays that lead with an axis of runs.

    A run that diverged or failed scores NaN. A curve is `[runs, points]`, and has no points where there is none.
    """

    validation: NDArray[Any]
    test: NDArray[Any]
    seconds: NDArray[Any]
    train_curve: NDArray[Any]
    validation_curve: NDArray[Any]

    @classmethod
    def without_curves(cls, validation: ArrayLike, test: ArrayLike, seconds: ArrayLike = 0.0) -> "Results":
        validation = np.asarray(validation)
        no_curve = np.empty((len(validation), 0))
        return cls(validation, np.asarray(test), np.broadcast_to(seconds, validation.shape), no_curve, no_curve)

    @classmethod
    def concatenate(cls, parts: Sequence["Results"]) -> "Results":
        """The runs of all parts. Curves that are shorter than others end in NaN."""
        return cls(**{each.name: _stacked([getattr(part, each.name) for part in parts]) for each in fields(cls)})

    def __len__(self) -> int:
        return len(self.validation)

    def __getitem__(self, rows: Any) -> "Results":
        return Results(**{each.name: getattr(self, each.name)[rows] for each in fields(self)})


@dataclass(frozen=True, kw_only=True)
class TaskFacts:
    """What a report says of the task. What an evaluator cannot know is None, and never zero.

    `population` says what the seeds sample: "fresh" data, one set of rows "resplit", or the "same" split.
    `curve_steps` is the step at each point of a curve. `epochs` is None under a budget in steps.
    `precision` is what `--precision` takes, or else what JAX was told for its matmuls.
    """

    name: str
    metric: str = "score"
    model: str | None = None
    population: str = "unknown"
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    epochs: int | None = None
    steps: int | None = None
    batch: int | None = None
    n_train: int | None = None
    n_validation: int | None = None
    n_test: int | None = None
    curve_steps: Sequence[int] | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    plan: str | None = None
    precision: str | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class ArmFacts:
    """What a report says of an arm, beside its scores. Notes and warnings are whole sentences."""

    parameters: int | None = None
    flops: float | None = None
    chunk: int | None = None
    steps: int | None = None  # Where each arm decides that for itself.
    can_be_stored: bool = True
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Once:
    """One run, in full. `result` has its scores and curves, and is empty if it failed with this `error`."""

    result: Mapping[str, Any]
    seconds: float | None = None
    error: str = ""
    log: Path | None = None
    measured: Measured = field(default_factory=list)

    @property
    def failure(self) -> str:
        return (f"See {self.log}\n" if self.log else "") + (self.error or "Its score is NaN.")


@dataclass(frozen=True)
class Recheck:
    """What came of training one of an arm's stored runs again.

    "close" is for a script that does not repeat exactly. A change of its score below `unseen` would have passed.
    """

    finding: Literal["same", "close", "changed"]
    unseen: float = 0.0
    arm: Arm | None = None


class OutOfRuns(InvalidExperiment):
    """More runs are needed than `--max-runs` has left."""


class RunCap:
    """`--max-runs`: the runs that one command may train, which all its evaluators share. Stored runs are free."""

    def __init__(self, most: int) -> None:
        if not (type(most) is int and most >= 1):
            raise JbenchError(f"--max-runs is a whole number from 1, not {most!r}.")
        self.most, self._left, self._lock = most, most, threading.Lock()

    def spend(self, runs: int) -> None:
        with self._lock:
            if runs > self._left:
                raise OutOfRuns(
                    f"A verdict needs more runs than --max-runs {self.most} allows. Raise it, or take fewer seeds. "
                    "Stored runs do not count."
                )
            self._left -= runs


class Evaluator(ABC):
    """Gives the scores of runs on one task. The protocol needs `evaluate` and the direction; the rest are extras."""

    # How many arms may be tuned at once, each from a thread of its own.
    concurrent_arms = 1
    # How many runs of `seconds_a_run` each are done in that time.
    parallel_runs = 1
    # How many chunks of runs keep the machine busy.
    chunks_at_once = 1
    # Whether it builds and trains the arms' recipes, on a `Track`. jbench can then change an optimizer or a budget.
    trains_recipes = False
    # Whether it has `weights`.
    keeps_weights = False
    # Whether it calls `progress` within a long run, so that silence means a hang.
    shows_progress = False
    # The protocol of an experiment that names none, where that is not the track's.
    protocol: str | None = None
    track: Any = None

    def __init__(self, lower_is_better: bool = True, progress: Progress | None = None) -> None:
        self.lower_is_better = lower_is_better
        self.progress: Progress = progress or no_progress
        self.stage = "training"
        self.trained = 0
        self.reused = 0
        self.cap: RunCap | None = None
        self.checked = 0  # The runs behind `rechecks`, which are not among the `trained`.
        self.rechecks: list[Recheck] = []

    @abstractmethod
    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        """The results of each run, in order. A run's scores depend on nothing but its arm, setting and seed."""

    def once(self, arm: Arm, setting: Mapping[str, Any], seed: int, probes: Sequence[Probe] = ()) -> Once:
        """One run, looked at closely."""
        self.prepare(arm, probes)
        results = self.evaluate(arm, [(setting, seed)])
        names = ("validation", "test", "train_curve", "validation_curve")
        measured = self.probe(arm, [(setting, seed)], probes) if probes else []
        result = {name: getattr(results, name)[0].tolist() for name in names}
        return Once(result, float(results.seconds[0]), measured=measured)

    def has_one_score(self, arm: Arm) -> bool:
        """Whether the arm's validation and test scores are one number. It is asked after its trials."""
        return False

    def sources(self, arm: Arm) -> list[Path] | None:
        """The files whose change makes the arm train again, or None where its code is known without them."""
        return None

    def spend(self, runs: int) -> None:
        """Call this before that many runs are trained."""
        if self.cap:
            self.cap.spend(runs)

    def losses(self, scores: NDArray[Any]) -> NDArray[Any]:
        """The scores, turned so that lower is better."""
        return scores if self.lower_is_better else -scores

    def task_facts(self) -> TaskFacts:
        return TaskFacts(name="unnamed")

    def arm_facts(self, arm: Arm, setting: Mapping[str, Any]) -> ArmFacts:
        return ArmFacts()

    def crashes(self, arm: Arm) -> tuple[Runs, Runs]:
        """The arm's runs that ended with no result, which NaN is not, and those that ended with one."""
        return (), ()

    def prepare(self, arm: Arm, probes: Sequence[Probe] = ()) -> None:
        """Make an arm ready, so that its mistakes show before anything trains."""

    def fingerprint(self, arm: Arm, probes: Sequence[Probe] = ()) -> str:
        """A hash of the code and data behind a prepared arm's results."""
        return arm.name

    def seconds_a_run(self, arm: Arm) -> float | None:
        """The usual time of one run, from runs that are finished or in progress. None if there are none."""
        return None

    def width(self, arm: Arm, setting: Mapping[str, Any]) -> int | None:
        """How many runs trained at once when the arm's latest were timed, where their seconds depend on that."""
        return None

    def seconds_at(self, arm: Arm, run: tuple[Mapping[str, Any], int], width: int) -> float:
        """A run's seconds, timed anew at this `width`."""
        raise NotImplementedError

    def splits(self, seed: int) -> Splits | None:
        """One seed's data as NumPy arrays, or None where it is not known, too large, or drawn by step."""
        return None

    def data_of(self, seed: int) -> Splits | None:
        """As `splits`, however large. Training data that are drawn by step come as the function that draws them."""
        return None

    def at_budget(self, multiple: float) -> "Evaluator":
        """The same task with this multiple of its training budget. It counts its own runs."""
        raise NotImplementedError

    def constant(self, arm: Arm, runs: Runs) -> NDArray[Any]:
        """The test score of the best constant prediction on each run's data, or NaN where that is not known."""
        return np.full(len(runs), np.nan)

    def probe(self, arm: Arm, runs: Runs, probes: Sequence[Probe]) -> Measured:
        raise NotImplementedError

    def probe_steps(self, probe: Probe) -> Sequence[int]:
        """The step at each time that the probe is measured."""
        raise NotImplementedError

    def same_start(self, first: Arm, first_runs: Runs, second: Arm, second_runs: Runs) -> bool | None:
        """Whether the second arm began with every one of the first's weight arrays, in these evaluated runs."""
        return None

    def weights(self, arm: Arm, runs: Runs) -> Any:
        """The scored variables of each run, stacked."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop all that still runs."""


def _stacked(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if arrays[0].ndim == 1:
        return np.concatenate(arrays)
    points = max(array.shape[1] for array in arrays)
    return np.concatenate([array if array.shape[1] == points else _padded(array, points) for array in arrays])


def _padded(curves: NDArray[Any], points: int) -> NDArray[Any]:
    return np.pad(curves, ((0, 0), (0, points - curves.shape[1])), constant_values=np.nan)
