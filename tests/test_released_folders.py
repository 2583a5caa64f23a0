"""The folders that the release 2033304 wrote still open whole, are drawn, and pass `verify`.

Each report has its command in `how_to_run`. The screen's was
`jbench screen optax:lion optax:sgd optax:nadam --track tabular --seeds 8 --protocol lean`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import DATA, assert_fits_the_schema, cli, cli_json, write

import jbench as jb

RELEASED = DATA / "version3"
REPORTS = ["run", "grid", "screen/optax-lion-tabular-0df4e884", "screen/optax-sgd-tabular-71e324f3"]


def stored(folder, name="report.json"):
    return json.loads((RELEASED / folder / name).read_text(encoding="utf-8"))


def leaves(node, path=()):
    """Each plain value by its path."""
    if not isinstance(node, dict | list):
        return {path: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {place: value for key, each in items for place, value in leaves(each, (*path, key)).items()}


def drawn(folder, page):
    cli("report", shutil.copytree(RELEASED / folder, "copy"))
    return Path("copy", page).read_text(encoding="utf-8")


@pytest.mark.parametrize("folder", REPORTS)
def test_a_report_opens_whole_and_passes_verify(folder):
    report = jb.Report.load(RELEASED / folder)
    assert report.to_dict() == stored(folder)
    typed = leaves(jb.Report.of(report.findings).to_dict())
    lost = [path for path, value in leaves(stored(folder)).items() if typed.get(path) != value]
    assert lost in ([], [("bench_report", "bench_version")])
    assert_fits_the_schema(report)
    audit = cli_json("verify", RELEASED / folder)
    assert audit["ok"] and audit["checked"] > 50


@pytest.mark.parametrize("folder", REPORTS[:2])
def test_verify_still_recomputes_it(folder):
    report = stored(folder)
    report["overall"][0]["p_value"] = 0.001
    assert cli_json("verify", write("changed.json", json.dumps(report)), code=1)["failures"]


@pytest.mark.parametrize(
    ("folder", "figures", "words"),
    [
        ("run", {"differences", "curves", "tuning"}, ["+14.3%", "ablation", "complex outer eigenvalues"]),
        ("grid", {"forest", "budget", "over-budget", "curves", "tuning"}, ["+26.6%", "+49.6%", "optax:sgd"]),
    ],
)
def test_a_run_and_a_grid_are_drawn_and_left_as_they_were(folder, figures, words):
    page = drawn(folder, "report.html")
    assert figures <= set(re.findall(r'<figure id="([\w-]+)"', page))
    assert [each for each in words if each not in page] == []
    assert Path("copy/report.json").read_bytes() == (RELEASED / folder / "report.json").read_bytes()


def test_a_screen_is_drawn_with_each_idea_and_leads_to_its_reports():
    page, rows = drawn("screen", "screen.html"), stored("screen", "screen.json")["results"]
    assert "<svg" in page and all(each in page for each in ("optax:nadam", "+24%", "+56.8%"))
    confirmed = [row for row in rows if row["report"]]
    assert len(confirmed) == 2
    for row in confirmed:
        assert f'{row["report"]}/report.html"' in page
        assert jb.Report.load(Path("copy", row["report"])).comparison["p_value"] == row["p_value"]
