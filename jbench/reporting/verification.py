"""Auditing a report: recompute all that follows from its own scores, by the formulas that made it."""

import math
import re
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError
from jbench.experiment.entries import without
from jbench.experiment.grid import speedup_of
from jbench.reporting import headlines, wording
from jbench.reporting.audit import Audit, weak_tuning
from jbench.reporting.findings import Details, Findings, Mechanism, PartRecord, Row, SingleFindings
from jbench.reporting.report import Report
from jbench.reporting.stored import Damaged
from jbench.stats.comparison import Comparison, compare, confidence, invalidity, mean_of, mostly_failed, penalised, std
from jbench.stats.overall import Cell, judge_each, judge_grid
from jbench.stats.unpaired import compare_unpaired
from jbench.stats.verdicts import ALPHA, BETTER, EXACT_PAIRS, LOOKS, PRACTICAL, system_verdict

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")
_AXIS_VALUE = re.compile(r"\w+=(?:[(\[].*?[)\]]|[^,)]*)")  # As lr=0.01 or hidden=(64, 64).


def verify(report: Report) -> Audit:
    if report.version == 1:
        from jbench.legacy.audit_1 import verify_version_1

        return verify_version_1(report)
    audit = Audit(exact=True)
    try:
        findings = report.findings
    except Damaged as error:
        audit.expect("the report", str(error), "what the schema allows")
        audit.unreadable = True
        return audit
    places = places_of(findings)
    for place, row in zip(places, findings.rows, strict=True):
        _lengths(audit, place, row.details)
    if audit.failures:
        audit.unreadable = True
        return audit
    try:
        for place, row in zip(places, findings.rows, strict=True):
            _row(audit, place, row)
        if report.version > 2:
            _overall(audit, findings)
            _parts(audit, findings)
        if isinstance(findings, SingleFindings):
            _single(audit, findings)
    except JbenchError as error:
        audit.expect("the report", "figures that nothing can be computed from", "sound ones", note=str(error))
    voided = any(result.voiding_warnings for result in findings.results)
    audit.expect("whether voiding_warnings has those of the rows", bool(findings.voiding_warnings) or not voided, True)
    audit.warnings += findings.warnings
    return audit


def check_whole(report: Report) -> None:
    """Refuse a report that is too damaged to be drawn."""
    audit = Audit(exact=True)
    if report.version > 1:
        for place, row in zip(places_of(report.findings), report.findings.rows, strict=True):
            _lengths(audit, place, row.details)
    if audit.failures:
        raise Damaged(f"The report is damaged at {audit.failures[0]['field']}. jbench verify lists what is wrong.")


def places_of(findings: Findings) -> list[str]:
    """How a failure names the fields of each row."""
    if isinstance(findings, SingleFindings):
        return [""]
    return [f"results[{i}]." for i in range(len(findings.rows))]


def _lengths(audit: Audit, place: str, details: Details) -> None:
    """Every list that goes by seed has an entry for each."""
    for role, arm in details.arms.items():
        n = details.n_seeds if details.comparison.paired else len(arm.scores.per_seed)
        by_seed: dict[str, Any] = {"per_seed": arm.scores.per_seed, "per_seed_cfg": arm.per_seed_cfg}
        for name, values in (by_seed | {"per_seed_validation": arm.per_seed_validation}).items():
            audit.expect(f"the length of {place}{role}.{name}", len(values), n)
        if runs := arm.runs:
            lengths = {len(column) for column in (runs.validation, runs.test, *runs.settings.values())}
            audit.expect(f"the lengths of {place}{role}.runs", sorted(lengths), [len(runs.seeds)])
        audit.expect(f"the finite scores in {place}{role}.per_seed", int(np.isfinite(arm.scores.per_seed).sum()), n)
        audit.expect(f"{place}{role}.diverged_seeds", arm.diverged_seeds, sorted({*arm.diverged_seeds} & {*range(n)}))
    if not details.comparison.paired:
        return
    lists: dict[str, Any] = {"constant.per_seed": details.constant.per_seed, "reproduce.seeds": details.reproduce.seeds}
    for probe in details.mechanism_signature.probes:
        for name, value in probe.values.items():
            lists |= {f"{name}.untrained": value.untrained, f"{name}.trained": value.trained}
    for budget in details.baseline_budgets:
        lists[f"the baseline's scores at {budget.multiple:g} times the budget"] = budget.per_seed
    for name, values in lists.items():
        audit.expect(f"the length of {place}{name}", len(values), details.n_seeds)
    audit.expect(f"the different seeds in {place}reproduce.seeds", len(set(details.reproduce.seeds)), details.n_seeds)


def _scores(details: Details) -> dict[str, NDArray[Any]]:
    """Each arm's scores in the precision that they were computed in."""
    try:
        dtype = jnp.dtype(details.comparison.score_dtype)
    except TypeError:
        raise JbenchError(f"{details.comparison.score_dtype!r} is no type of number.") from None
    return {role: np.array(arm.scores.per_seed).astype(dtype) for role, arm in details.arms.items()}


def _row(audit: Audit, place: str, row: Row) -> None:
    details, stated, lower_is_better = row.details, row.details.comparison, row.details.lower_is_better
    scores, n, formulas = _scores(details), details.n_seeds, details.reproduce.formulas
    audit.expect(f"{place}reproduce.formulas", formulas, details.bench_version)
    for role, arm in details.arms.items():
        name, values = f"{place}{role}{'.full' if role == 'baseline' else ''}", np.array(arm.scores.per_seed)
        audit.expect(f"{name}.n", arm.scores.n, len(values))
        audit.expect(f"{name}.mean", arm.scores.mean, mean_of(values, stated.scale))
        audit.expect(f"{name}.std", arm.scores.std, std(values))
        audit.expect(f"{place}{role}.diverged", arm.diverged, len(arm.diverged_seeds))
    looks = LOOKS if details.reproduce.seeds_asked == "auto" else {n: ALPHA}
    due = [[seeds, alpha] for seeds, alpha in looks.items() if seeds <= n]
    audit.expect(f"{place}looks", [[look.seeds, look.alpha] for look in details.looks], due)
    audit.expect(f"{place}the last look's p_value", details.looks[-1].p_value, stated.p_value)
    alpha, margin = looks.get(n, ALPHA), stated.margin["percent"] if stated.margin else None
    constant = np.array(details.constant.per_seed, float)
    paired = partial(compare, lower_is_better=lower_is_better, alpha=alpha, scale=stated.scale, formulas=formulas)
    if stated.paired:
        found = paired(scores["baseline"], scores["idea"], margin=margin)
        invalid = invalidity(scores["baseline"], constant, lower_is_better)
    else:
        found = compare_unpaired(scores["baseline"], scores["idea"], lower_is_better, margin=margin, alpha=alpha)
        invalid = None
    if details.bench_version > 2:
        invalid = invalid or mostly_failed(details.baseline.diverged, len(scores["baseline"]))
    audit.expect(f"whether {place}invalid is set", bool(details.invalid), bool(invalid))
    if invalid:
        found = replace(found, verdict=None, system_worked=False)
    _comparison(audit, f"{place}comparison", stated, found)
    if np.isfinite(constant).any():
        audit.expect(f"{place}constant.mean", details.constant.mean, float(np.nanmean(constant)))
    if details.off:
        against_baseline = paired(scores["baseline"], scores["off"])
        against_off = paired(scores["off"], scores["idea"])
        _comparison(audit, f"{place}off.scaffolding", details.off.scaffolding, against_baseline)
        _comparison(audit, f"{place}off.effect", details.off.effect, against_off)
    _diverged(audit, place, details)
    _mechanism(audit, place, details.mechanism_signature, ~np.isin(np.arange(n), details.idea.diverged_seeds))
    if details.tuner:
        first = details.reproduce.seeds[0]
        consecutive = list(range(first, first + n)) if isinstance(first, int) else None
        audit.expect(f"{place}reproduce.seeds", details.reproduce.seeds, consecutive)
        shared = sorted(set(details.reproduce.seeds) & set(details.reproduce.pilot_seeds))
        audit.expect(f"{place}the pilot's seeds that were evaluated too", shared, [])
    if details.tuner and details.tuner.is_biased:
        audit.warnings += weak_tuning(audit, details)
    if details.bench_version == 2:
        from jbench.legacy.reports import warnings_of_version_2

        audit.warnings += warnings_of_version_2(details)
    if details.bench_version > 2:
        _result(audit, place or "results[0].", row, found)


def _result(audit: Audit, place: str, row: Row, found: Comparison) -> None:
    result, details = row
    audit.expect(f"{place}practical_verdict", result.practical_verdict, found.practical_verdict)
    audit.expect(f"whether {place}comparison is that of its details", result.comparison == details.comparison, True)
    audit.expect(f"whether {place}speedup is set", bool(result.speedup), bool(details.baseline_budgets))
    if result.speedup and details.baseline_budgets:
        at_one = [budget.per_seed for budget in details.baseline_budgets if budget.multiple == 1]
        audit.expect(f"{place}baseline_budgets at 1", at_one, [details.baseline.scores.per_seed])
        recomputed = speedup_of(
            details.idea.scores.per_seed,
            details.idea.seconds_a_run,
            details.baseline_budgets,
            found,
        )
        _fields(audit, f"{place}speedup", asdict(result.speedup), asdict(recomputed))


def _diverged(audit: Audit, place: str, details: Details) -> None:
    arms = {"baseline": details.baseline, "idea": details.idea}
    scores = {role: np.array(arm.scores.per_seed) for role, arm in arms.items()}
    lost = {role: np.isin(np.arange(len(scores[role])), arm.diverged_seeds) for role, arm in arms.items()}
    constant = np.array(details.constant.per_seed, float) if details.comparison.paired else None
    stand_ins = penalised(
        [np.where(lost[role], np.nan, scores[role]) for role in arms], constant, details.lower_is_better
    )
    for role, values in zip(arms, stand_ins, strict=True):
        stated = scores[role][lost[role]].tolist()
        audit.expect(f"{place}{role}.per_seed where diverged", stated, values[lost[role]].tolist())


def _comparison(audit: Audit, name: str, stated: Comparison, found: Comparison) -> None:
    sampled = {}
    if found.n_pairs > EXACT_PAIRS:  # p and the interval are then sampled, and another JAX may draw other subsets.
        sampled["p_value"] = 0.012 * math.sqrt(found.p_value) + 1e-4
        sampled |= dict.fromkeys(("ci_low", "ci_high"), 0.05 * found.mde)
        sampled |= dict.fromkeys(("ci_low_pct", "ci_high_pct"), 0.05 * (found.mde_rel_pct or 0))
    for key, value in found.to_dict().items():
        if key != "warnings":
            note = f"The scores give p = {found.p_value:.2g}, which changes the verdict." if key == "verdict" else ""
            audit.expect(f"{name}.{key}", getattr(stated, key), value, slack=sampled.get(key, 0.0), note=note)


def _mechanism(audit: Audit, place: str, mechanism: Mechanism, sound: NDArray[np.bool_]) -> None:
    held = []
    for probe in mechanism.probes:
        bounded = [(value.bound, value) for value in probe.values.values() if value.bound]
        met: bool | None = None
        for key, when in (("holds_untrained", "untrained"), ("confirmed", "trained")):
            if bounded:
                holds = [bound.holds(np.array(getattr(value, when), float)[sound]).all() for bound, value in bounded]
                met = bool(sound.any() and all(holds))
            audit.expect(f"{place}mechanism_signature.{probe.name}.{key}", getattr(probe, key), met)
        if met is not None:
            held.append(met)
    audit.expect(f"{place}mechanism_signature.confirmed", mechanism.confirmed, all(held) if held else None)


def _overall(audit: Audit, findings: Findings) -> None:
    cells: dict[str, list[Cell]] = {}
    for result, details in findings.rows:
        if not details.invalid:
            scores = _scores(details)
            cell = Cell(
                track=result.track,
                at=result.at,
                baseline=scores["baseline"],
                idea=scores["idea"],
                lower_is_better=details.lower_is_better,
                seeds=details.reproduce.seeds if details.comparison.paired else None,
                paired=details.comparison.paired,
                scale=details.comparison.scale,
            )
            cells.setdefault(result.idea, []).append(cell)
    audit.expect("the ideas in overall", [each.idea for each in findings.overall], list(cells))
    overall = []
    if cells:
        verdict = judge_grid(cells, findings.rows[0].details.comparison.alpha)
        overall = verdict.overall
        audit.expect("best", findings.best, verdict.best)
        for i, (stated, found) in enumerate(zip(findings.overall, overall, strict=False)):
            _fields(audit, f"overall[{i}]", asdict(stated), asdict(found))
    if not isinstance(findings, SingleFindings):
        shared = wording.shared_verdict(overall)
        audit.expect("practical_verdict", findings.practical_verdict, shared)
        voiding = findings.voiding_warnings
        worked = shared == "helps" and not any(each.harms_in for each in overall) and not voiding
        audit.expect("worked", findings.worked, worked)
        expected = [wording.doubted(headlines.of_grid(overall, findings.rows, findings.best), voiding)]
        if findings.verdict not in expected and not voiding:
            from jbench.legacy.headlines_3 import grid_headline

            expected.append(grid_headline(overall, findings.rows, findings.best))
        audit.expect("verdict", findings.verdict, *expected)


def _parts(audit: Audit, findings: Findings) -> None:
    judged: dict[str, tuple[PartRecord, Cell]] = {}
    alpha = findings.rows[0].details.comparison.alpha
    for place, (_, details) in zip(places_of(findings), findings.rows, strict=True):
        scores, scale = _scores(details), details.comparison.scale
        for i, part in enumerate(details.parts):
            name, pair = f"{place}parts[{i}]", (scores[without(part.part)], scores["idea"])
            _comparison(
                audit, f"{name}.effect", part.effect, compare(*pair, details.lower_is_better, alpha=alpha, scale=scale)
            )
            if details.invalid:
                audit.expect(f"{name}.practical_verdict", part.practical_verdict, None)
            else:
                judged[name] = (
                    part,
                    Cell(part.part, {}, *pair, details.lower_is_better, details.reproduce.seeds, scale=scale),
                )
    answers = judge_each([cell for _, cell in judged.values()], alpha)
    for (name, (part, _)), (verdict, p_value) in zip(judged.items(), answers, strict=True):
        audit.expect(f"{name}.practical_verdict", part.practical_verdict, verdict)
        audit.expect(f"{name}.p_value", part.p_value, p_value)


def _fields(audit: Audit, name: str, stated: dict[str, Any], found: dict[str, Any]) -> None:
    for key, value in found.items():
        # These come from searches for a root, which stop a little apart on other hardware.
        slack = 1e-4 * abs(value) if isinstance(value, float) else 0.0
        audit.expect(f"{name}.{key}", stated[key], value, slack=slack)


def _single(audit: Audit, findings: SingleFindings) -> None:
    """The keys at the top of the report, against the details that have been audited."""
    details = findings.bench_report
    verdict, confirmed = details.comparison.verdict, details.mechanism_signature.confirmed
    if verdict not in PRACTICAL:
        return
    following = {
        "worked": verdict == BETTER and not findings.voiding_warnings,
        "practical_verdict": PRACTICAL[verdict],
        "system_verdict": system_verdict(verdict, confirmed),
        "system_judged": verdict is not None,
        "mechanism_ok": None if confirmed is None else int(confirmed),
    }
    for name, value in following.items():
        audit.expect(name, getattr(findings, name), value)
    if audit.failures:
        return
    if details.comparison.paired:
        audit.expect("confidence", findings.confidence, confidence(details.comparison), slack=0.75)
    _prose(audit, findings)


def _prose(audit: Audit, findings: SingleFindings) -> None:
    """Only a contradiction fails, since another release may word the same verdict and figures otherwise."""
    details = findings.bench_report
    openings = [
        wording.headline(each, details.idea_name, details.track, wording.opponent(details)) for each in PRACTICAL
    ]
    doubt = wording.doubted("", findings.voiding_warnings)
    audit.expect("whether verdict says that it cannot be trusted", findings.verdict.startswith(doubt), True)
    stated = findings.verdict.removeprefix(doubt)
    claimed = next((each for each in openings if stated.startswith(each)), None)
    if claimed is None:
        audit.warnings.append("The sentence under 'verdict' does not open as jbench words it. Go by the figures.")
    elif claimed != wording.opening(details):
        audit.expect("verdict", claimed, wording.opening(details))
    elif not details.invalid:
        _same_numbers(audit, "verdict", stated.removeprefix(claimed), wording.grounds(details))
    for key, sentence in wording.metrics(details).items():
        _same_numbers(audit, f"metrics.{key}", findings.metrics.get(key, ""), sentence)


def _same_numbers(audit: Audit, name: str, stated: str, recomputed: str) -> None:
    agree = _numbers(stated) == _numbers(recomputed)
    audit.expect(name, recomputed if agree else stated, recomputed)


def _numbers(sentence: str) -> list[str]:
    """Those of a setting come first, by their names, since a formatter may have sorted the report's keys."""
    return _NUMBER.findall(" ".join([*sorted(_AXIS_VALUE.findall(sentence)), _AXIS_VALUE.sub("", sentence)]))
