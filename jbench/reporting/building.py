"""From an experiment's outcome to its typed report."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import to_builtins
from msgspec.structs import asdict
from numpy.typing import NDArray

from jbench import __version__
from jbench.errors import JbenchError
from jbench.execution.evaluator import Evaluator, Measured, TaskFacts
from jbench.experiment.entries import Entry, without
from jbench.experiment.grid import seconds_a_run
from jbench.experiment.outcomes import GridOutcome, Outcome
from jbench.experiment.pilot import rank
from jbench.experiment.recording import ScoredRun
from jbench.experiment.studied import Studied
from jbench.reporting import cautions, findings, headlines, rechecks, wording
from jbench.reporting.findings import Details, Findings, Result, Row
from jbench.spec.axes import describe, describe_space
from jbench.spec.predictions import Probe
from jbench.stats.comparison import confidence, mean_of, std
from jbench.stats.verdicts import system_verdict

_CURVE_POINTS = 100


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What only the caller knows: how the experiment was asked for, and the hashes of each row."""

    how_to_run: str
    files: Sequence[str] = ()
    code_hashes: Sequence[str]
    experiments: Sequence[str]
    request: dict[str, Any] | None = None
    seconds: float = 0.0


def build(grid: GridOutcome, origin: Origin) -> Findings:
    for outcome in grid.outcomes:  # Asking may cost a script one more run, which the counts below must include.
        for studied in outcome.arms.values():
            outcome.entry.evaluator.arm_facts(studied.arm, studied.picks[0])
    if len(grid.outcomes) == 1:
        (outcome,) = grid.outcomes
        details = _details(outcome, grid, origin)
        return _single(_result(outcome, details, nested=False), details, grid, origin)
    results = [_result(outcome, _details(outcome, grid, origin), nested=True) for outcome in grid.outcomes]
    rows = [Row(result, result.details) for result in results if result.details]
    overall, first = grid.verdict.overall, rows[0].details
    shared = wording.shared_verdict(overall)
    sizes: dict[str, Any] = dict.fromkeys(("epochs", "batch", "steps", "n_train", "n_validation", "n_test"))
    warnings = cautions.recorded([*grid.verdict.warnings, *cautions.of_grid(rows)])
    voiding = warnings["voiding_warnings"]
    return findings.GridFindings(
        verdict=wording.doubted(headlines.of_grid(overall, rows, grid.verdict.best), voiding),
        practical_verdict=shared,
        worked=shared == "helps" and not any(each.harms_in for each in overall) and not voiding,
        **warnings,
        limitations=wording.grid_limitations(rows),
        how_to_run=origin.how_to_run,
        files=list(origin.files),
        results=results,
        overall=overall,
        best=grid.verdict.best,
        bench_report=findings.GridDetails(
            bench_version=3, budget=findings.Budget(**asdict(first.budget) | sizes), reproduce=first.reproduce
        ),
    )


def single_run(entry: Entry) -> dict[str, Any]:
    """The candidate's run on the first seed, at the middle of its axes, as JSON."""
    arm, probes, seed = entry.arms["idea"], entry.idea.probes, entry.design.evaluation_seeds(1)[0]
    run = entry.evaluator.once(arm, arm.middle(), seed, probes)
    if not run.result:
        raise JbenchError(f"{arm.name} failed. {run.failure}")
    data: dict[str, Any] = {"idea": entry.idea.name, "track": entry.track.name, "metric": entry.track.metric_name}
    data |= {"seed": seed, "setting": describe(arm.middle()), "train_curve": [], "validation_curve": []}
    data |= {"curve_steps": list(entry.evaluator.task_facts().curve_steps or ())}
    data |= {name: as_json(value) for name, value in run.result.items()}
    data["probes"] = to_builtins(
        mechanism(entry.evaluator, probes, run.measured, np.isfinite([run.result["test"]])).probes
    )
    return data | ({"seconds": run.seconds, "log": str(run.log)} if run.log else {})


def _single(result: Result, details: Details, grid: GridOutcome, origin: Origin) -> findings.SingleFindings:
    comparison, confirmed = details.comparison, details.mechanism_signature.confirmed
    mechanism_ok: Literal[0, 1] = 1 if confirmed else 0
    on_both: Any = system_verdict(comparison.verdict, confirmed)
    return findings.SingleFindings(
        verdict=wording.doubted(wording.verdict(details), result.voiding_warnings),
        practical_verdict=result.practical_verdict,
        worked=comparison.system_worked and not result.voiding_warnings,
        confidence=confidence(comparison) if comparison.paired else 0.0,
        system_verdict=on_both,
        mechanism_ok=None if confirmed is None else mechanism_ok,
        system_judged=comparison.verdict is not None,
        metrics=wording.metrics(details),
        warnings=result.warnings,
        serious_warnings=result.serious_warnings,
        voiding_warnings=result.voiding_warnings,
        limitations=wording.limitations(details),
        how_to_run=origin.how_to_run,
        files=list(origin.files),
        results=[result],
        overall=grid.verdict.overall,
        bench_report=details,
    )


def _result(outcome: Outcome, details: Details, nested: bool) -> Result:
    verdict: Any = outcome.comparison.practical_verdict
    return Result(
        idea=details.idea_name,
        track=details.track,
        at=describe(outcome.entry.at),
        practical_verdict=verdict,
        comparison=outcome.comparison,
        speedup=outcome.speedup,
        **cautions.recorded(cautions.of_outcome(outcome, details)),
        details=details if nested else None,
    )


def _details(outcome: Outcome, grid: GridOutcome, origin: Origin) -> Details:
    entry, evaluator = outcome.entry, outcome.entry.evaluator
    task = evaluator.task_facts()
    baseline, candidate = outcome.arms["baseline"], outcome.arms["idea"]
    scores = {role: seed_scores(each, entry.track.scale) for role, each in outcome.scores.items()}
    off = None
    if outcome.ablation:
        against_baseline, against_off = outcome.ablation
        off = findings.OffRecord(
            **_arm(outcome, "off", grid), **asdict(scores["off"]), scaffolding=against_baseline, effect=against_off
        )
    protocol: Any = entry.protocol
    population: Any = task.population
    return Details(
        bench_version=3,
        idea_name=entry.idea.name,
        description=entry.idea.description,
        track=entry.track.name,
        model=task.model,
        metric=task.metric,
        metric_direction="lower is better" if evaluator.lower_is_better else "higher is better",
        protocol=protocol,
        n_seeds=outcome.comparison.n_pairs,
        looks=[
            findings.Look(seeds=each.n_pairs, alpha=each.alpha, p_value=each.p_value)
            for each in (*outcome.earlier, outcome.comparison)
        ],
        population=population,
        data_notes=cautions.still_true(task.notes, entry),
        invalid=outcome.invalid,
        one_score=any(evaluator.has_one_score(each.arm) for each in outcome.arms.values()),
        at_ceiling=outcome.at_ceiling,
        baseline=findings.BaselineRecord(**_arm(outcome, "baseline", grid), full=scores["baseline"]),
        idea=findings.IdeaRecord(**_arm(outcome, "idea", grid), **asdict(scores["idea"])),
        off=off,
        parts=[_part(outcome, part, grid) for part in outcome.parts],
        constant=findings.Constant(mean=as_json(rank(outcome.constant)[1]), per_seed=as_json(outcome.constant)),
        comparison=outcome.comparison,
        tuned_by_one_arm={
            "baseline": [name for name in baseline.arm.tuned if name not in candidate.arm.tuned],
            "idea": [name for name in candidate.arm.tuned if name not in baseline.arm.tuned],
        },
        same_initial_weights=evaluator.same_start(baseline.arm, baseline.runs, candidate.arm, candidate.runs),
        mechanism_signature=mechanism(
            evaluator, entry.idea.probes, outcome.probes, sound=np.isfinite(candidate.results.test)
        ),
        baseline_budgets=outcome.baseline_budgets,
        budget=findings.Budget(
            epochs=task.epochs,
            batch=task.batch,
            steps=task.steps,
            n_train=task.n_train,
            n_validation=task.n_validation,
            n_test=task.n_test,
            seconds=origin.seconds,
            runs_trained=sum(each.trained for each in grid.evaluators),
            peak_memory_bytes=task.peak_memory_bytes,
            runs_reused=sum(each.reused for each in grid.evaluators),
            runs_checked=sum(each.checked for each in grid.evaluators),
            reuse=rechecks.in_words(grid.evaluators),
        ),
        custom_track=findings.CustomTrack(name=task.name, file=entry.custom_file) if entry.custom else None,
        reproduce=_reproduce(outcome, task, origin, grid.outcomes.index(outcome)),
    )


def _reproduce(outcome: Outcome, task: TaskFacts, origin: Origin, row: int) -> findings.Reproduce:
    design, evaluator = outcome.entry.design, outcome.entry.evaluator
    return findings.Reproduce(
        versions={"jbench": __version__, "python": platform.python_version(), **task.versions},
        device=task.device,
        plan=task.plan,
        precision=task.precision,
        chunk={role: evaluator.arm_facts(each.arm, each.picks[0]).chunk for role, each in outcome.arms.items()},
        seed=int(design.seed),
        seeds=outcome.seeds,
        pilot_seeds=list(design.pilot_seeds) if outcome.entry.finished_seeds is None else [],
        code_hash=origin.code_hashes[row],
        experiment=origin.experiments[row],
        seeds_asked="auto" if design.seeds == "auto" else outcome.comparison.n_pairs,
        request=origin.request,
        formulas=3,
    )


def seed_scores(scores: NDArray[Any], scale: str) -> findings.SeedScores:
    mean = mean_of(scores, scale)
    return findings.SeedScores(mean=mean, std=std(scores), n=len(scores), per_seed=as_json(scores))


def _part(outcome: Outcome, part: str, grid: GridOutcome) -> findings.PartRecord:
    role, effect = without(part), outcome.parts[part]
    verdict: Any
    verdict, p_value = grid.part_verdicts.get((outcome, part), (None, effect.p_value))
    return findings.PartRecord(
        **_arm(outcome, role, grid),
        **asdict(seed_scores(outcome.scores[role], effect.scale)),
        part=part,
        effect=effect,
        practical_verdict=verdict,
        p_value=p_value,
    )


def _arm(outcome: Outcome, role: str, grid: GridOutcome) -> dict[str, Any]:
    """The fields that all arms' records have."""
    studied, evaluator = outcome.arms[role], outcome.entry.evaluator
    arm, tuning, results = studied.arm, studied.tuning, studied.results
    facts, task = evaluator.arm_facts(arm, studied.picks[0]), evaluator.task_facts()
    diverged = np.isnan(results.test)
    seconds = seconds_a_run(studied)
    rate = 1 / seconds if seconds and task.device else None
    record = findings.ArmRecord(
        name=arm.name,
        description=outcome.entry.baseline_in_words if role == "baseline" else "",
        best_cfg=describe(studied.typical if arm.space else {}),
        centre=describe(tuning.centre),
        space=describe_space(arm.space),
        searched=_searched(studied),
        tuned=arm.tuned,
        inherits=list(arm.inherits),
        notes=[*outcome.entry.notes.get(role, ()), *facts.notes],
        trials=studied.trials,
        diverged=int(diverged.sum()),
        diverged_seeds=np.flatnonzero(diverged).tolist(),
        diverged_runs=studied.diverged_runs,
        parameters=facts.parameters,
        flops=facts.flops,
        seconds=studied.seconds + tuning.seconds,
        seconds_a_run=seconds,
        runs_per_second=rate,
        flops_per_second=rate * facts.flops if rate and facts.flops else None,
        sweep_split="test" if outcome.entry.design.tuner.is_biased else "validation",
        sweep=[
            findings.Tried(cfg=describe(setting), mean=as_json(rank(each)[1]), n=len(each), diverged=rank(each)[0])
            for setting, each in tuning.tried
        ],
        per_seed_validation=as_json(results.validation),
        per_seed_cfg=[describe(pick) for pick in studied.picks],
        curve=_curve(results.train_curve[~diverged], task.curve_steps, task),
        validation_curve=_curve(results.validation_curve[~diverged], task.curve_steps, task),
        runs=_run_table(studied.every_run) if grid.run_count <= findings.MOST_RUNS else None,
    )
    return asdict(record)


def _run_table(runs: Sequence[ScoredRun]) -> findings.RunTable:
    settings = [describe(run.setting) for run in runs]
    axes = dict.fromkeys(axis for setting in settings for axis in setting)
    return findings.RunTable(
        seeds=[run.seed for run in runs],
        settings={axis: [setting.get(axis) for setting in settings] for axis in axes},
        validation=as_json([run.validation for run in runs]),
        test=as_json([run.test for run in runs]),
    )


def _searched(studied: Studied) -> dict[str, tuple[float, float]]:
    settings = [*(setting for setting, _ in studied.tuning.tried), *studied.tried]
    values = {name: [float(setting[name]) for setting in settings] for name in studied.arm.ranges}
    return {name: (min(tried), max(tried)) for name, tried in values.items()}


def _curve(curves: NDArray[Any], steps: Sequence[int] | None, task: TaskFacts) -> findings.Curve | None:
    """`curves` is `[seeds, points]`. A point that some seed lacks is left out."""
    if not curves.size:
        return None
    points = np.unique(np.linspace(0, curves.shape[1] - 1, _CURVE_POINTS).round().astype(int))
    low, median, high = np.quantile(curves[:, points], (0.1, 0.5, 0.9), axis=0, method="nearest")
    at_steps = [int(steps[point]) for point in points] if steps and len(steps) == curves.shape[1] else None
    by_epoch = at_steps and task.epochs == curves.shape[1] and at_steps[0] > 0
    return findings.Curve(
        epoch=(points + 1).tolist() if by_epoch else None,
        step=at_steps,
        low=as_json(low),
        median=as_json(median),
        high=as_json(high),
    )


def mechanism(
    evaluator: Evaluator, probes: Sequence[Probe], measured: Measured, sound: NDArray[np.bool_]
) -> findings.Mechanism:
    """Each probe's values, and whether its prediction held on every seed that did not diverge."""
    records = [_probe(evaluator, probe, values, sound) for probe, values in zip(probes, measured, strict=True)]
    judged = [record.confirmed for record in records if record.confirmed is not None]
    return findings.Mechanism(confirmed=all(judged) if judged else None, probes=records)


def _probe(
    evaluator: Evaluator, probe: Probe, measured: Mapping[str, NDArray[Any]], sound: NDArray[np.bool_]
) -> findings.ProbeRecord:
    values = {}
    for name in dict.fromkeys([*probe.bounds, *measured]):
        times, along = measured[name], None
        if times.shape[1] > 2:
            along = _curve(times[sound], evaluator.probe_steps(probe), evaluator.task_facts())
        values[name] = findings.ProbeValue(
            bound=probe.bounds.get(name), untrained=as_json(times[:, 0]), trained=as_json(times[:, -1]), along=along
        )
    confirmed = holds_untrained = seeds_holding = None
    if probe.bounds:
        holds = np.all([bound.holds(measured[name]) for name, bound in probe.bounds.items()], axis=0)[sound]
        confirmed = bool(sound.any() and holds[:, -1].all())
        holds_untrained = bool(sound.any() and holds[:, 0].all())
        seeds_holding = int(holds[:, -1].sum())
    return findings.ProbeRecord(
        name=probe.name,
        prediction=probe.prediction or "",
        confirmed=confirmed,
        holds_untrained=holds_untrained,
        seeds_holding=seeds_holding,
        seeds_judged=int(sound.sum()),
        values=values,
    )


def as_json(values: Any) -> Any:
    """Python numbers, with None for what is not finite."""
    wide = np.asarray(values, float)
    return np.where(np.isfinite(wide), wide, None).tolist()  # type: ignore[call-overload]
