"""Runs that are already finished, as an evaluator that looks their scores up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbench.execution.evaluator import Evaluator, Results, Runs, TaskFacts
from jbench.spec.arm import Arm

_ROW = "row"
TRIED = (None, "pruned", "diverged")  # A setting whose run ended so was tried. One whose run crashed was not.


class FinishedRun(NamedTuple):
    """`unfinished` is how a run ended that did not finish, such as "pruned". `place` is where it stands in its file."""

    arm: str
    track: str
    seed: str
    setting: dict[str, Any]
    validation: float
    test: float
    unfinished: str | None
    place: str


class TableEvaluator(Evaluator):
    """The runs of one track. Seeds go by their position in `seeds`, since a table may call them anything."""

    def __init__(self, runs: Sequence[FinishedRun], facts: TaskFacts, lower_is_better: bool) -> None:
        super().__init__(lower_is_better)
        self._runs, self._facts = runs, facts
        self.seeds = sorted({run.seed for run in runs}, key=lambda seed: (len(seed), seed))
        tests = np.array([run.test for run in runs if np.isfinite(run.test)])
        with np.errstate(over="ignore"):  # Scores printed from float32 carry its rounding, and ties must survive that.
            single = (tests.astype(np.float32) == tests).all() and (tests * 2**12 % 1).any()
        self._dtype = np.float32 if single else np.float64

    def trials(self, arm: Arm) -> dict[int, list[dict[str, Any]]]:
        """The settings that each seed was run at. Each names its row, since two rows may not differ in any other."""
        position = {seed: i for i, seed in enumerate(self.seeds)}
        found: dict[int, list[dict[str, Any]]] = {}
        for row, run in enumerate(self._runs):
            if run.arm == arm.name:
                found.setdefault(position[run.seed], []).append(run.setting | {_ROW: row})
        return dict(sorted(found.items()))

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        """A run that did not finish scores NaN, even if it has a last value."""
        found = [self._runs[setting[_ROW]] for setting, _ in runs]
        scores = np.array([(np.nan, np.nan) if run.unfinished else (run.validation, run.test) for run in found])
        scores[~np.isfinite(scores)] = np.nan
        return Results.without_curves(scores[:, 0], scores[:, 1].astype(self._dtype))

    def crashes(self, arm: Arm) -> tuple[Runs, Runs]:
        """Only of seeds that have no other run. In a sweep, a failure is how a poor setting often ends."""
        crashed, finished = list[Any](), list[Any]()
        for seed, settings in self.trials(arm).items():
            is_lost = all(self._runs[setting[_ROW]].unfinished not in TRIED for setting in settings)
            (crashed if is_lost else finished).append((settings[0], seed))
        return crashed, finished

    def task_facts(self) -> TaskFacts:
        return self._facts


def as_declared(setting: dict[str, Any]) -> dict[str, Any]:
    """A trial's setting as the table has it."""
    return {name: value for name, value in setting.items() if name != _ROW}
