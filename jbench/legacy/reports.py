"""Reports of versions 1 and 2 as today's types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from jbench.errors import JbenchError
from jbench.reporting import findings, wording
from jbench.reporting.findings import Details, Result, SingleFindings
from jbench.reporting.stored import Json, as_mapping, lower_is_better, stated_arms, stated_scores
from jbench.spec.axes import is_number
from jbench.stats.comparison import compare, std
from jbench.stats.verdicts import system_verdict

_STUDIES_OF_VERSION_2 = (
    "A pilot on 4 further seeds picked among listed values and centred each range, widening it where needed. Each "
    "seed then searched from that centre, on a grid moved by a random shift that both arms shared, and chose by its "
    "own validation score. No choice used a test score."
)


def from_version_2(found: SingleFindings) -> SingleFindings:
    return replace(found, results=[_only_row(found.bench_report, found.warnings)])


def method_of_version_2(details: Details) -> str | None:
    """How the arms were tuned, where today's protocol of that name does otherwise."""
    return _STUDIES_OF_VERSION_2 if details.protocol == "studies" else None


def warnings_of_version_2(details: Details) -> list[str]:
    if not (method_of_version_2(details) and details.shared_lists):
        return []
    return [
        f"Both arms tuned the list {details.shared_lists[0]}, and the pilot chose for all seeds. That rule calls "
        "too many placebos significant. Run the experiment again: each seed now chooses."
    ]


def _only_row(details: Details, warnings: list[str]) -> Result:
    verdict: Any = details.comparison.practical_verdict
    return Result(
        idea=details.idea_name,
        track=details.track,
        at={},
        practical_verdict=verdict,
        comparison=details.comparison,
        speedup=None,
        warnings=warnings,
        details=None,
    )


def from_version_1(data: Json) -> SingleFindings:
    """Version 1 has no interval and may contradict its scores, so its figures are computed from those."""
    bench = data["bench_report"]
    arms = stated_arms(bench)
    scores = {role: stated_scores(arms, role) for role in ("baseline", "idea")}
    if len(scores["baseline"]) != len(scores["idea"]):
        raise JbenchError("The report's arms have different numbers of scores, so they cannot be paired.")
    comparison = compare(scores["baseline"], scores["idea"], lower_is_better(bench))
    n = comparison.n_pairs
    summaries = {
        role: findings.SeedScores(mean=float(np.mean(each)), std=std(each), n=n, per_seed=each)
        for role, each in scores.items()
    }
    sizes: dict[str, Any] = dict.fromkeys(("epochs", "batch", "steps", "n_train", "n_validation", "n_test"))
    details = Details(
        bench_version=1,
        idea_name=str(bench.get("idea_name", "The idea")),
        description="",
        track=str(bench.get("track", "its track")),
        model=None,
        metric=str(bench.get("metric", "score")),
        metric_direction="lower is better" if comparison.lower_is_better else "higher is better",
        protocol="classic",
        n_seeds=n,
        looks=[findings.Look(seeds=n, alpha=comparison.alpha, p_value=comparison.p_value)],
        population="unknown",
        data_notes=[],
        invalid=None,
        baseline=findings.BaselineRecord(**_version_1_arm("baseline", arms), full=summaries["baseline"]),
        idea=findings.IdeaRecord(**_version_1_arm("idea", arms), **asdict(summaries["idea"])),
        off=None,
        constant=findings.Constant(mean=None, per_seed=[None] * n),
        comparison=comparison,
        tuned_by_one_arm={},
        same_initial_weights=None,
        mechanism_signature=findings.Mechanism(confirmed=None, probes=[]),
        budget=findings.Budget(**sizes, seconds=0.0, runs_trained=0, runs_reused=0),
        custom_track=None,
        reproduce=findings.Reproduce(
            versions={},
            device=None,
            plan=None,
            chunk={},
            seed=0,
            seeds=list(range(n)),
            pilot_seeds=[],
            code_hash="",
            experiment="",
            seeds_asked=n,
            request=None,
        ),
    )
    row = _only_row(details, [])
    on_both: Any = system_verdict(comparison.verdict, None)
    return SingleFindings(
        verdict=wording.opening(details),
        practical_verdict=row.practical_verdict,
        worked=comparison.system_worked,
        confidence=0.0,
        system_verdict=on_both,
        mechanism_ok=None,
        system_judged=comparison.verdict is not None,
        metrics=wording.metrics(details),
        warnings=[],
        limitations=str(data.get("limitations", "")),
        how_to_run=str(data.get("how_to_run", "not recorded")),
        files=[],
        results=[row],
        bench_report=details,
        as_reported={"verdict": data.get("verdict", "not recorded"), **as_mapping(bench.get("mechanism_signature"))},
    )


def _version_1_arm(role: str, arms: Mapping[str, Json]) -> dict[str, Any]:
    sweep = [
        findings.Tried(cfg=as_mapping(tried.get("cfg")), mean=float(tried["mean"]), n=0, diverged=0)
        for tried in arms[role]["sweep"]
        if is_number(tried.get("mean"))
    ]
    record = findings.ArmRecord(
        name=role,
        best_cfg=as_mapping(arms[role].get("best_cfg")),
        centre={},
        space={},
        tuned=[],
        trials=None,
        diverged=0,
        diverged_seeds=[],
        diverged_runs=0,
        parameters=None,
        flops=None,
        seconds=None,
        sweep_split="test",
        sweep=sweep,
        per_seed_validation=[],
        per_seed_cfg=[],
        curve=None,
    )
    return asdict(record)
