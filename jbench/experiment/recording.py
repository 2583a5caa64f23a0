"""A record of every run that a protocol asks for, kept without its help."""

from typing import Any, NamedTuple

from jbench.execution.evaluator import Evaluator, Results, Runs
from jbench.spec.arm import Arm
from jbench.spec.axes import Setting


class ScoredRun(NamedTuple):
    setting: Setting
    seed: int | str
    validation: float
    test: float


def scored(runs: Runs, results: Results) -> list[ScoredRun]:
    scores = zip(runs, results.validation.tolist(), results.test.tolist(), strict=True)
    return [ScoredRun(dict(setting), int(seed), validation, test) for (setting, seed), validation, test in scores]


class Recorder:
    """Stands in for an evaluator while one arm is tuned. A run that is asked for twice is recorded once."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self.runs: dict[str, ScoredRun] = {}

    def evaluate(self, arm: Arm, runs: Runs) -> Results:
        results = self._evaluator.evaluate(arm, runs)
        self.runs |= {repr((run.setting, run.seed)): run for run in scored(runs, results)}
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)
