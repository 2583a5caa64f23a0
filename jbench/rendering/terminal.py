"""Each command's answer as text for a terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from jbench import wording
from jbench.rendering.text import printable
from jbench.wording import number

Json = Mapping[str, Any]
_COLOURS = {"helps": "green", "harms": "red", "pass": "green", "fail": "red", "warn": "yellow"}
_SHOWN_WARNINGS = 4


def summary(report: Json, folder: Path | None) -> str:
    bench = report["bench_report"]
    result, probes = bench["comparison"], bench["mechanism_signature"]["probes"]
    scores = {"baseline": bench["baseline"]["full"], "idea": bench["idea"]}
    rows = [
        [role, f"{number(each['mean'])} ± {each['std']:.2g}", arm["diverged"], f"{arm['parameters']:,}"]
        + [
            f"{arm['flops'] / 1e9:.3g}",
            f"{arm['seconds']:.1f}",
            wording.setting({k: v for k, v in arm["best_cfg"].items() if k in arm["tuned"]}),
        ]
        for role, each in scores.items()
        for arm in [bench[role]]
    ]
    fields = [("change", wording.evidence(result)), ("power", wording.power(result))]
    if off := bench["off"]:
        fields.append(
            (
                "off",
                f"scaffolding against baseline {_brief(off['scaffolding'])}; on against off {_brief(off['effect'])}",
            )
        )
    fields.append(("mechanism", wording.mechanism(bench["mechanism_signature"]).removeprefix("The mechanism ")))
    fields += [
        ("", f"Failed on {p['seeds_judged'] - p['seeds_holding']} seeds: {p['prediction']}")
        for p in probes
        if not p["confirmed"]
    ]
    fields.append(("data", " ".join(bench["data_notes"])))
    fields += [("scope", "These rows only, not new data from their source.")] * (bench["population"] != "fresh")
    fields += [("warning", text) for text in report["warnings"][:_SHOWN_WARNINGS]]
    fields += [("warning", f"{len(report['warnings']) - _SHOWN_WARNINGS} more are in the report.")] * bool(
        report["warnings"][_SHOWN_WARNINGS:]
    )
    runs = bench["budget"]
    fields.append(
        ("runs", f"{runs['runs_trained']:,} trained, {runs['runs_reused']:,} reused, {runs['seconds']:.1f} s")
    )
    return _lines(
        _headline(report["practical_verdict"], wording.headline(result["verdict"], bench["idea_name"], bench["track"])),
        _table(["", bench["metric"], "diverged", "params", "GFLOP", "seconds", "setting"], rows),
        _fields(fields),
        f"report     {printable(folder / 'report.html')}" if folder else "",
    )


def comparison(data: Json, baseline: str, idea: str) -> str:
    means = f"{idea} {number(data['idea_mean'])}, {baseline} {number(data['baseline_mean'])}"
    fields = [
        ("means", f"{means} ({'lower' if data['lower_is_better'] else 'higher'} is better)"),
        ("change", wording.evidence(data)),
        ("power", wording.power(data)),
        ("data", " ".join(data["notes"])),
        *(("warning", text) for text in data["warnings"]),
    ]
    return _lines(_headline(data["practical_verdict"], data["verdict"] or "too few pairs"), _fields(fields))


def single_run(data: Json) -> str:
    curves = list(enumerate(zip(data["train_curve"], data["validation_curve"], strict=True), 1))
    shown = curves[:: -(len(curves) // 13 + 1)][::-1]
    values = [
        [name, number(value["untrained"][0]), number(value["trained"][0]), wording.bound(value["bound"])]
        for probe in data["probes"]
        for name, value in probe["values"].items()
    ]
    score = "diverged" if data["test"] is None else f"test {data['metric']} {number(data['test'])}"
    return _lines(
        printable(
            f"{data['idea']} on {data['track']} ({wording.setting(data['setting'])}), seed {data['seed']}: {score}"
        ),
        _table(["epoch", "training loss", "validation"], [[epoch, *map(number, pair)] for epoch, pair in shown]),
        _table(["probe value", "untrained", "trained", "prediction"], values) if values else "",
        _fields(("holds" if probe["confirmed"] else "fails", probe["prediction"]) for probe in data["probes"]),
    )


def screen(data: Json, folder: Path) -> str:
    rows = [
        [row["idea"], row["track"] or "", row["practical_verdict"] or "failed", *wording.screened(row)]
        for row in data["results"]
    ]
    fields = [("failed", f"{row['idea']}: {' '.join(row['error'].split())}") for row in data["results"] if row["error"]]
    fields.append(("skipped", ", ".join(data["skipped"]) + " (no idea in the file)" * bool(data["skipped"])))
    return _lines(
        wording.screen_headline(data),
        _table(["idea", "track", "verdict", "change", "seeds", "p", "Holm p"], rows),
        _fields(fields),
        f"report     {printable(folder / 'screen.html')}",
    )


def calibration(data: Json) -> str:
    wrong = [[r["placebo"], r["seeds"], r["experiments"], wording.share(r["false_positive"])] for r in data["placebos"]]
    found = [
        [f"{r['effect_pct']:g}%", r["seeds"], *(wording.share(r[key]) for key in ("power", "coverage_pct", "coverage"))]
        for r in data["planted"]
    ]
    return _lines(
        printable(
            f"{data['protocol']} on {data['track']}, {data['experiments']} experiments. The aim is 5% false positives."
        ),
        _table(["placebo", "seeds", "experiments", "false positives (95% interval)"], wrong),
        _table(["planted gain", "seeds", "power", "covered in percent", "covered in units"], found),
    )


def checks(data: Json) -> str:
    lines = [
        f"{typer.style(each['status'], _COLOURS[each['status']])}  {each['name']:10} "
        + "\n                 ".join(map(printable, each["detail"].splitlines()))
        for each in data["checks"]
    ]
    if cost := data["estimate"]:
        lines.append(
            f"A run with {cost['seeds']} seeds takes {cost['compilations']} compilations, "
            f"about {cost['runs']:,} runs and about {cost['seconds']:.0f} s."
        )
    return _lines(*lines)


def audit(data: Json) -> str:
    failures = data["failures"]
    opening = f"{len(failures)} contradiction(s)." if failures else f"{data['checked']} values follow from the scores."
    # Those that carry a note matter most, and a changed score can contradict thousands of others.
    shown = sorted(failures, key=lambda failure: not failure["note"])[:20]
    return _lines(
        _headline("fail" if failures else "pass", opening),
        *(
            printable(f"  {f['field']}: stated {f['stated']}, recomputed {f['recomputed']}. {f['note']}".rstrip())
            for f in shown
        ),
        _fields(("warning", text) for text in data["warnings"]),
    )


def catalogue(data: Json) -> str:
    lines = ["Ideas (also any .py file, or optax:NAME such as optax:lion)"]
    for idea in data["ideas"]:
        axes = "; ".join(f"{name} {wording.axis(axis)}" for name, axis in idea.get("axes", {}).items())
        lines.append(
            _fields(
                [(f"  {idea['name']}", idea["description"]), ("", axes and f"On {idea['track']}. Axes: {axes}")], 18
            )
        )
        lines.append(_fields([(f"    {name}", text) for name, text in idea.get("variants", {}).items()], 36))
    lines.append("Tracks (also any .py file, or --data FILE). Options: --track NAME:OPTION=V,OPTION=V")
    for track in data["tracks"]:
        options = wording.setting(track["options"]) if track.get("options") else ""
        lines.append(_fields([(f"  {track['name']}", track["description"]), ("", options)], 18))
    return _lines(*lines)


def _brief(result: Json) -> str:
    return f"{wording.change(result).partition(' ')[0]} (p = {result['p_value']:.2g})"


def _headline(word: str | None, sentence: str) -> str:
    word = word or "no verdict"
    return f"{typer.style(word.upper(), _COLOURS.get(word, 'yellow'), bold=True)}: {printable(sentence)}"


def _lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def _fields(fields: Iterable[tuple[str, str]], indent: int = 11) -> str:
    width = max(60, min(shutil.get_terminal_size((100, 24)).columns, 120))
    return _lines(
        *(
            textwrap.fill(
                printable(text),
                width,
                initial_indent=f"{printable(name):{indent - 1}} ",
                subsequent_indent=" " * indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for name, text in fields
        )
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
