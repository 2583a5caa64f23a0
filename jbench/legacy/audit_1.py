"""Auditing a version 1 report, which may lack or move keys, and may have rounded any number."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from jbench.reporting.audit import ABSENT, Audit, weak_tuning
from jbench.reporting.report import Report
from jbench.spec.axes import is_number
from jbench.stats.comparison import compare, std
from jbench.stats.verdicts import ALPHA, BETTER, PRACTICAL, system_verdict

_VERSION_1_DRAWS = 20_000


def verify_version_1(report: Report) -> Audit:
    audit, bench = Audit(exact=False), report.bench_report
    scores = {role: np.array(report.scores(role), float) for role in ("baseline", "idea")}
    n = len(scores["baseline"])
    for role, values in scores.items():
        audit.expect(f"the length of {role}.per_seed", len(values), max(n, 2))
        audit.expect(f"the finite scores in {role}.per_seed", int(np.isfinite(values).sum()), len(values))
    if audit.failures:
        return audit
    # What the rounding of the listed scores can move a figure by.
    blur = _resolution(np.concatenate(list(scores.values())).tolist())
    audit.expect("n_seeds", bench.get("n_seeds", ABSENT), n)
    for role, values in scores.items():
        _arm(audit, f"{role}.full" if "full" in bench[role] else role, report.arms()[role], values, blur)
    verdict, confirmed = _comparison(audit, report, scores, blur), _confirmed(report)
    following = {
        "worked": verdict == BETTER,
        "practical_verdict": PRACTICAL[verdict],
        "system_verdict": system_verdict(verdict, confirmed),
        "mechanism_ok": None if confirmed is None else int(confirmed),
    }
    for name, value in following.items():
        audit.expect(name, report.get(name, ABSENT), value)
    audit.warnings += weak_tuning(audit, report.findings.rows[0].details)
    return audit


def _confirmed(report: Report) -> bool | None:
    """Whether the report says that the mechanism held, in any of the three places where it may."""
    signature = report.bench_report.get("mechanism_signature")
    places = [signature, signature.get("predicted_vs_observed")] if isinstance(signature, dict) else []
    stated = [place.get("confirmed") for place in places if isinstance(place, dict)] + [report.get("mechanism_ok")]
    return next((bool(each) for each in stated if each is not None), None)


def _arm(audit: Audit, name: str, arm: Mapping[str, Any], scores: Any, blur: float) -> None:
    n, spread = len(scores), std(scores)
    audit.expect(f"{name}.n", arm.get("n", ABSENT), n)
    audit.expect(f"{name}.mean", arm.get("mean", ABSENT), float(scores.mean()), slack=blur)
    audit.expect(f"{name}.std", arm.get("std", ABSENT), spread, spread * math.sqrt(1 - 1 / n), slack=blur)
    for i, tried in enumerate(arm["sweep"] if isinstance(arm.get("sweep"), list) else []):
        listed = tried.get("per_seed") if isinstance(tried, dict) else None
        if isinstance(listed, list) and listed and all(map(is_number, listed)):
            _arm(audit, f"{name}.sweep[{i}]", tried, np.array(listed, float), blur)


def _comparison(audit: Audit, report: Report, scores: dict[str, Any], blur: float) -> str | None:
    stated = report.comparison if isinstance(report.comparison, dict) else {}
    found = compare(scores["baseline"], scores["idea"], report.lower_is_better)
    wide = 3 * blur + 2e-3 * found.mde  # The t quantile may come from a printed table.
    slacks = {"delta_mean": blur, "per_seed_diffs": blur, "mde": wide, "n_pairs": 0.0, "idea_wins": 0.0}
    for name, slack in (slacks | {"mde_rel_pct": 100 * wide / (abs(found.baseline_mean) or 1)}).items():
        audit.expect(f"comparison.{name}", stated.get(name, ABSENT), getattr(found, name), slack=slack)
    p, claimed = found.p_value, stated.get("p_value", ABSENT)
    sampling = 4 * math.sqrt(p * (1 - p) / _VERSION_1_DRAWS) + 2 / _VERSION_1_DRAWS
    if is_number(claimed) and audit.agree(claimed, p, sampling) and (claimed < ALPHA) != (p < ALPHA):
        audit.warnings.append(f"p is {claimed} as sampled and {p:.4g} here: the verdict hangs on sampling error.")
        found = compare(
            scores["baseline"], scores["idea"], report.lower_is_better, alpha=p + sampling * (claimed < ALPHA)
        )
    changes = stated.get("verdict", found.verdict) != found.verdict
    note = f"The scores give p = {p:.2g}, which {'changes' if changes else 'does not change'} the verdict."
    audit.expect("comparison.p_value", claimed, p, slack=sampling, note=note)
    audit.expect("comparison.verdict", stated.get("verdict", ABSENT), found.verdict)
    audit.expect("comparison.system_worked", stated.get("system_worked", ABSENT), found.system_worked)
    return found.verdict


def _resolution(scores: list[float]) -> float:
    """The coarsest unit among scores that were all rounded to some number of digits, or of decimals."""
    digits = max(len(Decimal(repr(score)).as_tuple().digits) for score in scores)
    return 10.0 ** (Decimal(max(map(abs, scores))).adjusted() + 1 - min(max(digits, 2), 7))
