"""The typed result of `jbench history`. Its JSON, its summary and its page are views of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from jbench.errors import JbenchError, Serious, Voiding
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.execution.scripts.git import Commit
from jbench.experiment.design import Design
from jbench.experiment.history import HistoryOutcome, Judged
from jbench.reporting import cautions, rechecks, wording
from jbench.reporting.audit import Audit
from jbench.reporting.findings import Verdict
from jbench.stats.comparison import compare
from jbench.stats.verdicts import ALPHA, PRACTICAL, verdict_of

SHORT = 8  # The digits by which a commit is shown.
_FIGURES = ("delta_mean", "ci_low", "ci_high", "delta_pct", "ci_low_pct", "ci_high_pct", "alpha")


class Change(Struct, frozen=True, kw_only=True):
    """From the commit `against` to `commit`. The figures are None where there was no test.

    `p_value` is corrected for the looks and, for a single commit, for the other commits: below 0.05 it is real. The
    interval has the level `1 - alpha` of the look at which the seeds ended, and is not corrected for other commits.
    `score` is the commit's mean on the seeds that all commits share. `before` and `after` are both on each seed.
    """

    commit: str
    subject: str
    score: float | None = None
    error: str | None = None
    against: str | None = None
    practical_verdict: Verdict | None = None
    p_value: float | None = None
    delta_mean: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    delta_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    alpha: float | None = None
    seeds: int = 0
    before: list[float] = []
    after: list[float] = []
    warnings: list[str] = []

    @property
    def short(self) -> str:
        return self.commit[:SHORT]


class HistoryFindings(Struct, frozen=True, kw_only=True):
    """`start` is the commit before the range, and `commits` are those in it, oldest first."""

    history_version: int = 1
    total: Change
    start: Change
    commits: list[Change]
    metric: str
    lower_is_better: bool
    tuned: list[str]
    protocol: str
    seed: int
    warnings: list[str]
    serious_warnings: list[str]
    voiding_warnings: list[str]
    runs_trained: int
    runs_reused: int
    runs_checked: int
    reuse: str
    seconds: float
    how_to_run: str
    experiment: str


def build(
    outcome: HistoryOutcome,
    commits: Sequence[Commit],
    evaluator: ScriptEvaluator,
    design: Design,
    warnings: Sequence[str],
    **origin: Any,
) -> HistoryFindings:
    def change(position: int, judged: Judged | None) -> Change:
        scores, failure = outcome.scores.get(position), outcome.failures.get(position)
        fields: dict[str, Any] = {"commit": commits[position].hash, "subject": commits[position].subject}
        fields |= {"score": None if scores is None else float(np.nanmean(scores)), "error": failure}
        if judged is None:
            return Change(**fields)
        step, alpha = judged.step, design.looks[len(judged.step.after)]
        found = compare(step.before, step.after, evaluator.lower_is_better, alpha=alpha)
        fields |= {name: getattr(found, name) for name in _FIGURES} | {"practical_verdict": step.practical_verdict}
        return Change(
            **fields,
            against=commits[judged.against].hash,
            p_value=step.p_value,
            seeds=len(step.after),
            before=step.before.tolist(),
            after=step.after.tolist(),
            warnings=list(map(str, judged.warnings)),
        )

    start, *changes = (change(position, outcome.steps.get(position)) for position in range(len(commits)))
    # What voids one commit's verdict leaves the others'.
    of_commits = [text for judged in outcome.steps.values() for text in judged.warnings]
    of_commits = [Serious(text) if isinstance(text, Voiding) else text for text in of_commits]
    if broken := [commits[position].hash[:SHORT] for position in outcome.failures]:
        does = "does" if len(broken) == 1 else "do"
        of_commits.append(f"{wording.listed(broken, 5)} {does} not run, so the next verdict covers that change too.")
    return HistoryFindings(
        total=change(outcome.last, outcome.total),
        start=start,
        commits=changes,
        metric=evaluator.track.metric,
        lower_is_better=evaluator.lower_is_better,
        protocol=design.protocol,
        seed=design.seed,
        **cautions.recorded([*outcome.total.warnings, *warnings, *of_commits, *outcome.warnings]),
        runs_trained=evaluator.trained,
        runs_reused=evaluator.reused,
        runs_checked=evaluator.checked,
        reuse=rechecks.in_words([evaluator]),
        **origin,
    )


def verify(findings: HistoryFindings) -> Audit:
    """Each change's figures, and that its corrected p is no smaller than its own and gives its verdict."""
    audit = Audit(exact=True)
    for place, change in (("total", findings.total), *((each.short, each) for each in findings.commits)):
        if change.against is None:
            continue
        if change.alpha is None or change.p_value is None:
            raise JbenchError(f"The history is damaged: {place} lacks its p or its alpha. Run it again.")
        found = compare(change.before, change.after, findings.lower_is_better, alpha=change.alpha)
        for name in _FIGURES[:-1]:
            audit.expect(f"{place}.{name}", getattr(change, name), getattr(found, name))
        audit.expect(f"{place}.p_value", change.p_value, max(change.p_value, found.p_value))
        gain = -found.delta_mean if findings.lower_is_better else found.delta_mean
        verdict = PRACTICAL[verdict_of(change.p_value, gain, ALPHA)]
        audit.expect(f"{place}.practical_verdict", change.practical_verdict, verdict, None)
    return audit
