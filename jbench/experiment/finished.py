"""The protocol for runs that are already finished: each seed picks among its runs by validation, and no more."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jbench.execution.finished import TableEvaluator, as_declared
from jbench.experiment import doubts
from jbench.experiment.design import Design
from jbench.experiment.entries import Entry, Task
from jbench.experiment.outcomes import GridOutcome, conclude, outcome_of
from jbench.experiment.pilot import Tried, Tuning
from jbench.experiment.recording import scored
from jbench.experiment.studied import Studied
from jbench.spec.arm import Arm
from jbench.spec.idea import Idea
from jbench.spec.script import ScriptTrack
from jbench.stats.verdicts import ALPHA


def judge_finished(
    tracks: Sequence[TableEvaluator],
    arms: Sequence[str],
    *,
    select_lowest: bool,
    paired: bool,
    margin: float | None,
) -> GridOutcome:
    """The first of `arms` is the baseline. An idea that has no runs on a track has no row there."""
    baseline, *ideas = map(_named, arms)
    tasks = {evaluator: Task(evaluator) for evaluator in tracks}
    baselines = {evaluator: _picked(evaluator, baseline, select_lowest) for evaluator in tracks}
    outcomes = []
    for arm in ideas:
        for evaluator in (each for each in tracks if each.trials(arm)):
            studied = {"baseline": baselines[evaluator], "idea": _picked(evaluator, arm, select_lowest)}
            entry = Entry(
                idea=Idea(ScriptTrack(evaluator.task_facts().name), arm, name=arm.name),
                task=tasks[evaluator],
                design=Design(margin=margin),
                default_baseline=baseline,
                finished_seeds=[_seed_name(evaluator, position) for position in studied["idea"].seeds],
                paired=paired,
            )
            outcomes.append(outcome_of(entry, studied, evaluator.constant(arm, studied["idea"].runs), ALPHA))
    result = conclude(outcomes)
    if paired:
        doubts.add_to(result)
    return result


def _seed_name(evaluator: TableEvaluator, position: int) -> int | str:
    name = evaluator.seeds[position]
    return int(name) if name.isdecimal() and len(name) < 19 else name


def _named(name: str) -> Arm:
    def build(model: Any) -> Any:
        raise NotImplementedError("a finished run is never built")

    build.__name__ = name
    return Arm(build, {})


def _picked(evaluator: TableEvaluator, arm: Arm, select_lowest: bool) -> Studied:
    trials = evaluator.trials(arm)
    runs = [(setting, seed) for seed, settings in trials.items() for setting in settings]
    results = evaluator.evaluate(arm, runs)
    # Without a validation score, a run that finished still comes before one that did not.
    unranked = np.where(np.isnan(results.test), np.inf, np.finfo(float).max)
    losses = np.where(np.isnan(results.validation), unranked, results.validation * (1 if select_lowest else -1))
    starts = np.cumsum([0, *map(len, trials.values())])
    best = [start + int(losses[start:stop].argmin()) for start, stop in pairwise(starts)]
    most = max(map(len, trials.values()))
    by_setting: dict[str, tuple[dict[str, Any], list[float]]] = {}
    for (setting, _), validation in zip(runs, results.validation, strict=True):
        by_setting.setdefault(repr(as_declared(setting)), (as_declared(setting), []))[1].append(validation)
    tried = [Tried(setting, np.array(scores)) for setting, scores in by_setting.values()] if most > 1 else []
    return Studied(
        arm=arm,
        tuning=Tuning({}, tried),
        seeds=list(trials),
        picks=[as_declared(runs[i][0]) for i in best],
        results=results[np.array(best)],
        tried=[],
        trials=most,
        diverged_runs=int(np.isnan(results.test).sum()),
        seconds=0.0,
        every_run=[
            run._replace(setting=as_declared(run.setting), seed=_seed_name(evaluator, seed))
            for run, (_, seed) in zip(scored(runs, results), runs, strict=True)
        ],
    )
