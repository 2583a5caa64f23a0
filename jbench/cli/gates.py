"""`--require`: the exit code of a report."""

from typing import TYPE_CHECKING, Annotated

from jbench.cli.shell import Result, option
from jbench.errors import JbenchError, choose
from jbench.reporting import wording

if TYPE_CHECKING:
    from jbench.reporting.findings import Findings, Row

NO_HARM = "no-harm"
Require = Annotated[
    str | None,
    option("Exit with 1 unless every idea has this verdict. no-harm rules out a loss of --margin.", "helps|no-harm"),
]


def check(require: str | None, margin: float | None) -> None:
    if require:
        choose("verdict", require, dict.fromkeys(("helps", "inconclusive", "harms", NO_HARM)))
    if require == NO_HARM and margin is None:
        raise JbenchError("--require no-harm needs the loss to rule out, in percent, as in --margin 1.")


def gated(result: Result, findings: "Findings", require: str | None, margin: float | None) -> Result:
    if all(row.details.invalid for row in findings.rows):
        return result._replace(code=3, complaint=f"Error: {findings.rows[0].details.invalid}")
    if require and (unmet := _unmet(findings, require, margin or 0.0)):
        return result._replace(code=1, complaint=f"Required '{require}', and {unmet}.")
    if require == NO_HARM:
        return result._replace(text=f"{result.text}\nno-harm    passes: a loss of {margin:g}% is ruled out.")
    return result


def _unmet(findings: "Findings", required: str, margin: float) -> str | None:
    """Why the report does not meet `--require`, if it does not."""
    if findings.voiding_warnings:
        return f"the verdict cannot be trusted. {findings.voiding_warnings[0].removesuffix('.')}"
    for row in findings.rows:
        if row.details.invalid:
            return f"there is no verdict on {row.result.condition}"
    if required == NO_HARM:
        for row in findings.rows:
            if harm := _possible_harm(row, margin):
                return f"for {row.result.idea} on {row.result.condition} {harm}" if findings.rows[1:] else harm
        return None
    for overall in findings.overall:
        whose = f" for {overall.idea}" if len(findings.overall) > 1 else ""
        if overall.practical_verdict != required:
            return f"the verdict{whose} is '{overall.practical_verdict}'"
        if required == "helps" and overall.harms_in:
            return f"{overall.idea} harms on {overall.harms_in[0]}"
    return None


def _possible_harm(row: "Row", margin: float) -> str | None:
    from jbench.stats.no_harm import loss_of

    # The score that stands in for a missing one is the worst that was seen, which may be no loss at all.
    for arm in (row.details.idea, row.details.baseline):
        if arm.diverged:
            return f"{arm.name} has no score on {wording.count(arm.diverged, 'seed')}"
    comparison = row.result.comparison
    status = loss_of(margin, comparison)
    if status == "exceeded":
        return f"the loss is larger than {margin:g}%: the change is {wording.change(comparison)}"
    if status == "undecided":
        more = "Take more --seeds" if row.details.reproduce.seeds_asked == "auto" else "Try --seeds auto"
        return f"a loss of {margin:g}% is not ruled out: the change is {wording.change(comparison)}. {more}"
    return None
