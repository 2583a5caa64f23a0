"""A warning's weight reaches every place that shows the verdict."""

import html
import json
from pathlib import Path

import pytest
from learners import BASELINE, ONE, TWO, learner
from support import cli, cli_json, write

import jbench as jb
from jbench.errors import Serious, Voiding
from jbench.reporting.rendering.methods import methods
from jbench.reporting.rendering.pages import report_page
from jbench.reporting.rendering.paper import paper_files
from jbench.reporting.verification import verify

pytestmark = pytest.mark.usefixtures("blank_figures")
ROUTINE = [f"Routine remark {i}." for i in range(5)]
DOUBT, VOID = "The labels leak.", "The seed is ignored. Pass it on."
FILE = f"""
    import jbench as jb
    from jbench.errors import Serious, Voiding
    from learners import BASELINE, learner
    track = jb.ScriptTrack("t", warnings=[*{ROUTINE}, WARNING])
    idea = jb.Idea(track, learner("faster", saving=2), baseline=BASELINE)
"""


def judged(*warnings, grid):
    doubtful = jb.ScriptTrack("doubtful", warnings=[*ROUTINE, *warnings])
    idea = jb.Idea(doubtful, learner("faster", saving=2), baseline=BASELINE)
    return jb.benchmark(idea, track=[ONE, TWO, doubtful] if grid else None, cache=False)


@pytest.mark.parametrize("grid", [False, True])
def test_a_serious_warning_is_shown_with_the_verdict(grid):
    report = judged(Serious(DOUBT), grid=grid)
    assert report.serious_warnings == ["doubtful: " * grid + DOUBT] == report.warnings[:1]
    assert report.worked and not report.voiding_warnings
    assert repr(report).startswith("HELPS") and DOUBT in repr(report) and ROUTINE[-1] not in repr(report)
    assert DOUBT in methods(report.findings) and ROUTINE[0] not in methods(report.findings)


@pytest.mark.parametrize("grid", [False, True])
def test_a_voiding_warning_takes_the_headline(grid):
    report = judged(Serious(DOUBT), Voiding(VOID), grid=grid)
    assert report.serious_warnings == ["doubtful: " * grid + text for text in (VOID, DOUBT)]
    assert report.voiding_warnings == report.serious_warnings[:1] and not report.worked
    first = repr(report).splitlines()[0]
    assert first.startswith("UNTRUSTED: This verdict cannot be trusted.") and "The seed is ignored." in first
    top = html.unescape(report_page(report)).split("<body>")[1].split("<svg")[0]
    assert "cannot be trusted" in top and VOID in top and DOUBT in top
    files = paper_files(report)
    assert all("cannot be trusted" in files[name] for name in ("table.tex", "table.md", "methods.md"))
    assert "untrusted" in files["table.csv"]
    hidden = report.to_dict() | {"verdict": report.verdict.split("At face value: ")[1]}
    assert verify(jb.Report(hidden)).failures
    assert verify(jb.Report(hidden | {"voiding_warnings": [], "worked": True})).failures


@pytest.mark.slow
def test_require_and_a_screen_heed_the_weights():
    write("void.py", FILE.replace("WARNING", f"Voiding({VOID!r})"))
    write("doubt.py", FILE.replace("WARNING", f"Serious({DOUBT!r})"))
    assert "The seed is ignored" in cli("run", "void.py", "--require", "helps", code=1).stderr
    assert cli_json("run", "doubt.py", "--require", "helps")["serious_warnings"] == [DOUBT]
    said = cli("screen", "void.py", "doubt.py", "--seeds", 8, "--out", "screen").stdout
    rows = json.loads(Path("screen/screen.json").read_text())["results"]
    assert [(row["idea"], row["practical_verdict"]) for row in rows] == [("doubt", "helps"), ("void", None)]
    for text in (said, Path("screen/screen.html").read_text(encoding="utf-8")):
        assert DOUBT in text and "The seed is ignored" in text and "picked from a screen" not in text
