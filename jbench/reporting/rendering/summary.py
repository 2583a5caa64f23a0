"""A report as a few lines for a terminal. The first line is the answer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jbench.reporting import cautions, headlines, throughput, wording
from jbench.reporting.findings import ArmRecord, Details, Findings, Row, SingleFindings
from jbench.reporting.rendering import terminal
from jbench.reporting.rendering.text import printable
from jbench.reporting.wording import number
from jbench.stats.comparison import Comparison
from jbench.stats.overall import Overall

Field = tuple[str, str]
_SHOWN_WARNINGS = 4
_SHOWN_GRID_WARNINGS = 2
_SHOWN_SERIOUS = 12  # A grid may have one for each of its rows.
_MOST_ROWS = 12  # With more results than this, a grid's table has only a row for each idea.


def summary(findings: Findings, folder: Path | None = None, *, colour: bool = True, opening: str | None = None) -> str:
    if isinstance(findings, SingleFindings):
        details, shown = findings.bench_report, _SHOWN_WARNINGS
        answer = opening or wording.doubted(wording.opening(details), findings.voiding_warnings)
        first = terminal.headline(wording.in_a_word(findings), answer, colour)
        tables, fields = [_arms(details)], list(_single_fields(findings.rows[0]))
    else:
        shown = _SHOWN_GRID_WARNINGS
        first = terminal.headline(grid_word(findings), findings.verdict, colour)
        tables, fields = _grid_tables(findings), list(_grid_fields(findings))
    if parts := [part for row in findings.rows for part in row.details.parts]:
        header, *lines = parts_table(findings.rows)
        tables.append(terminal.table(header, lines) if len(lines) <= 2 * _MOST_ROWS else "")
        fields.append(("parts", wording.of_parts(parts) if tables[-1] else "The report has each part's verdict."))
    fields += [("warning", text) for text in _warnings(findings, shown)]
    cost = findings.whole.budget
    if cost.runs_trained or cost.runs_reused:
        fields.append(("runs", f"{cost.runs_trained:,} trained, {cost.runs_reused:,} reused, {cost.seconds:.1f} s"))
    if any(row.details.reproduce.plan == "accelerator" for row in findings.rows):
        fields += [("speed", throughput.achieved(findings.rows)), ("faster", throughput.advice(findings.rows))]
    fields.append(("reuse", cost.reuse))
    last = f"report     {printable(folder / 'report.html')}" if folder else ""
    return terminal.lines(first, *tables, terminal.fields(fields), last)


def _warnings(findings: Findings, room: int) -> list[str]:
    """The serious warnings, and as many of the others as there is room for."""
    serious = findings.serious_warnings
    others = [text for text in findings.warnings if text not in serious]
    shown = [*serious[:_SHOWN_SERIOUS], *others[: max(room - len(serious), 0)]]
    if hidden := len(serious) + len(others) - len(shown):
        of_them = f", {len(serious[_SHOWN_SERIOUS:])} of them serious" if serious[_SHOWN_SERIOUS:] else ""
        shown.append(f"The report has {hidden} more{of_them}.")
    return shown


def _arms(details: Details) -> str:
    """A column that is known for neither arm is left out."""

    def cells(arm: ArmRecord) -> dict[str, str]:
        return {
            details.metric if details.tuner else f"{details.metric} ({details.metric_direction})": number(
                arm.scores.mean
            ),
            "std": f"{arm.scores.std:.2g}",
            "diverged": str(arm.diverged),
            "params": "" if arm.parameters is None else f"{arm.parameters:,}",
            "GFLOP": "" if arm.flops is None else f"{arm.flops / 1e9:.3g}",
            "seconds": f"{arm.seconds:.1f}" if (arm.seconds or 0) >= 0.05 else "",
            "setting": wording.setting({name: arm.best_cfg[name] for name in arm.tuned}) if arm.tuned else "",
        }

    rows = {"baseline": cells(details.baseline), "idea": cells(details.idea)}
    if not details.tuner:
        rows = {arm.name: cells(arm) for arm in (details.baseline, details.idea)}
    names = [name for name in cells(details.idea) if any(row[name] for row in rows.values())]
    return terminal.table(["", *names], [[role, *(row[name] for name in names)] for role, row in rows.items()])


def _single_fields(row: Row) -> Iterator[Field]:
    result, details = row
    yield "change", wording.evidence(details.comparison)
    yield "power", wording.power(details)
    if result.speedup:
        yield "speed-up", wording.speedup(result.speedup)
    if details.tuner:
        yield "baseline", " ".join([f"{wording.baseline(details)}.", *details.baseline.notes])
    yield "tuning", " ".join([*cautions.unequal_axes(details), *details.idea.notes])
    if off := details.off:
        yield (
            "ablation",
            f"switched off, against the baseline {_brief(off.scaffolding)}; on against off {_brief(off.effect)}",
        )
    mechanism = details.mechanism_signature
    if mechanism.probes or details.idea.parameters is not None:
        yield "mechanism", wording.mechanism(mechanism).removeprefix("The mechanism ")
    for probe in mechanism.probes:
        if probe.confirmed is False:
            failed = wording.count(probe.seeds_judged - (probe.seeds_holding or 0), "seed")
            yield "", f"Failed on {failed}: {probe.prediction}"
    yield "scores", wording.scoring(details)
    yield "data", " ".join(details.data_notes)
    if not details.tuner:
        yield "scope", wording.CANNOT_KNOW
    if details.population in ("resplit", "same"):
        yield "scope", "These rows only, not new data from their source."


def grid_word(findings: Findings) -> str | None:
    """One word must not hide that ideas differ, or that one harms somewhere."""
    if findings.voiding_warnings:
        return wording.UNTRUSTED
    verdicts = {each.practical_verdict for each in findings.overall}
    if len(verdicts) > 1 or (findings.practical_verdict == "helps" and not findings.worked):
        return "mixed"
    return findings.practical_verdict


def _grid_tables(findings: Findings) -> list[str]:
    rows, found = findings.rows, []
    if findings.overall:
        found.append(overall_table(findings))
    if _several_conditions(findings) and len(rows) + len(findings.overall) <= _MOST_ROWS:
        found.append(results_table(findings))
    return [terminal.table(header, lines) for header, *lines in found]


def overall_table(findings: Findings) -> list[list[str]]:
    rows_of: dict[str, list[Row]] = {}
    for row in findings.rows:
        rows_of.setdefault(row.result.idea, []).append(row)
    several = _several_conditions(findings)
    return _table([_overall_cells(each, rows_of[each.idea], several) for each in headlines.ranked(findings.overall)])


def results_table(findings: Findings) -> list[list[str]]:
    several_ideas = len({row.result.idea for row in findings.rows}) > 1
    weights = {each.idea: each.weights for each in findings.overall} if _several_conditions(findings) else {}
    lines = []
    for row in findings.rows:
        weight = weights.get(row.result.idea, {}).get(row.result.condition)
        lines.append(_row_cells(row, several_ideas) | {"weight": "" if weight is None else f"{weight:.0%}"})
    return _table(lines)


def parts_table(rows: Sequence[Row]) -> list[list[str]]:
    lines = []
    for result, details in rows:
        for part in details.parts:
            change, interval = wording.effect(part.effect)
            lines.append(
                {
                    "part": part.part,
                    "of": f"{result.idea} on {result.condition}" if len(rows) > 1 else "",
                    "verdict": wording.part_verdict(part, result) or "none",
                    "change": change,
                    f"{wording.level(part.effect.alpha)} interval": interval,
                    "p": wording.p_value(part.p_value),
                }
            )
    return _table(lines)


def _several_conditions(findings: Findings) -> bool:
    return len({row.result.condition for row in findings.rows}) > 1


def _overall_cells(overall: Overall, own: Sequence[Row], several_conditions: bool) -> dict[str, str]:
    change, interval = wording.in_percent(overall) if several_conditions else wording.effect(own[0].result.comparison)
    cells = {
        "overall" if several_conditions else "": overall.idea,
        "verdict": wording.overall_word(overall, own) or "none",
        "change": change,
        f"{wording.level(own[0].result.comparison.alpha)} interval": interval,
        "p": wording.p_value(overall.p_value),
    }
    if not several_conditions:
        only_row = _row_cells(own[0], several_ideas=False)
        return cells | {name: only_row[name] for name in ("speed-up", "on against off", "margin")}
    across = overall.across_tracks
    return cells | {
        "helps in": f"{len(overall.helps_in)} of {len(own)}",
        "harms in": str(len(overall.harms_in)),
        "across tracks": f"{across.practical_verdict} (p = {wording.p_value(across.p_value)})" if across else "",
        **{name: headlines.trend(overall, own, name) or "no clear trend" for name in overall.trend},
    }


def _row_cells(row: Row, several_ideas: bool) -> dict[str, str]:
    result, comparison, off = row.result, row.result.comparison, row.details.off
    change, interval = wording.effect(comparison)
    return {
        "uncorrected": f"{result.idea} on {result.condition}" if several_ideas else result.condition,
        "verdict": wording.in_a_word(result) or "none",
        "baseline": number(comparison.baseline_mean),
        "change": change,
        "interval": interval,
        "p": wording.p_value(comparison.p_value),
        "speed-up": wording.saving(result.speedup),
        "on against off": wording.effect(off.effect)[0] if off else "",
        "margin": comparison.margin["status"] if comparison.margin else "",
    }


def _table(rows: Sequence[dict[str, str]]) -> list[list[str]]:
    """The header and the lines, without the columns that are empty."""
    names = [name for name in rows[0] if any(row.get(name) for row in rows)]
    return [names, *([row.get(name, "") for name in names] for row in rows)]


def direction(findings: Findings) -> str:
    directions = {row.details.lower_is_better for row in findings.rows}
    if len(directions) > 1:
        return "An overall change below zero is a gain. A single row's is in the direction of its own metric."
    return "A change above zero is a gain." if directions == {False} else "A change below zero is a gain."


def reading(findings: Findings) -> str:
    sentences = [direction(findings)]
    if _several_conditions(findings):
        sentences.append(wording.WEIGHTING)
    if findings.overall[1:]:
        sentences.append(f"The overall p is corrected for {len(findings.overall)} ideas.")
        sentences.append(wording.lost_to_correction([each.idea for each in findings.overall if _excludes_zero(each)]))
    if cautions.unlike_baselines(findings.rows):
        sentences.append(
            "The baseline's score differs between ideas, since it is searched as each idea is, and a seed that "
            "diverged gets the worst score of its own comparison."
        )
    return " ".join(filter(None, sentences))


def _excludes_zero(overall: Overall) -> bool:
    """Whether the interval says more than the verdict does."""
    low, high = overall.ci_low_pct, overall.ci_high_pct
    return overall.practical_verdict == "inconclusive" and low is not None and high is not None and low * high > 0


def _grid_fields(findings: Findings) -> Iterator[Field]:
    rows = findings.rows
    yield "reading", reading(findings)
    if len(rows) + len(findings.overall) > _MOST_ROWS and any(row.result.speedup for row in rows):
        yield "speed-up", "; ".join(filter(None, (_speedup_range(each.idea, rows) for each in findings.overall)))
    if rows[0].details.tuner:
        baselines = list(dict.fromkeys(wording.baseline(row.details) for row in rows))
        names = list(dict.fromkeys(row.details.baseline.description or row.details.baseline.name for row in rows))
        yield (
            "baseline",
            f"{baselines[0]}." if len(baselines) == 1 else f"{wording.listed(names, 3)}, set for each row.",
        )
    unequal = [(row.result.idea, sentence) for row in rows for sentence in cautions.unequal_axes(row.details)]
    sentences = list(dict.fromkeys(text.replace("the idea", idea) for idea, text in unequal))
    yield "tuning", " ".join(sentences[:3] + (["The report has more."] if sentences[3:] else []))
    yield "scores", " ".join(filter(None, dict.fromkeys(wording.scoring(row.details) for row in rows)))
    probed = [row.details.mechanism_signature.confirmed for row in rows]
    if judged := [each for each in probed if each is not None]:
        yield "mechanism", f"is confirmed in {sum(judged)} of {wording.count(len(judged), 'probed row')}."
    if not rows[0].details.tuner:
        yield "data", " ".join(rows[0].details.data_notes)
        yield "scope", wording.CANNOT_KNOW


def _speedup_range(idea: str, rows: Sequence[Row]) -> str:
    speedups = [row.result.speedup for row in rows if row.result.idea == idea and row.result.speedup]
    known = [each.steps for each in speedups if each.steps is not None]
    outside = f", out of range in {len(speedups) - len(known)}" if len(known) < len(speedups) else ""
    return f"{idea} {min(known):.2f} to {max(known):.2f}{outside}" if known else f"{idea} out of range"


def _brief(comparison: Comparison) -> str:
    return f"{wording.effect(comparison)[0]} (p = {wording.p_value(comparison.p_value)})"
