import csv
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from learners import BASELINE, ONE, TWO, learner
from matplotlib.figure import Figure
from support import DATA, LINE, LR, TINY, cli, cli_json

import jbench as jb
from jbench.reporting.cautions import unequal_axes
from jbench.reporting.rendering import drawing, tables
from jbench.reporting.rendering.methods import methods
from jbench.reporting.rendering.pages import report_page
from jbench.reporting.rendering.summary import summary

NAMES = ["<b>a_b & 50%</b>", "[red]x", "=1+1", "$x$ \\y {z}"]


@jb.arm(lr=LR)
def fragile(model, lr, key):
    return jb.Recipe(model, optax.adam(jnp.where(jax.random.uniform(key) < 0.2, jnp.nan, lr), b1=0.5))


@jb.probe("<i>It fits</i>", error=jb.below(0.4))
def fits(run):
    return {"error": run.test_loss(run.net)}


@pytest.fixture(scope="module")
def report():
    return jb.benchmark(jb.Idea(TINY, fragile, probes=[fits], name=NAMES[0]), 8, cache=False)


@pytest.fixture(scope="module")
def grid():
    ideas = [jb.Idea(ONE, learner(name, saving=1.3), baseline=BASELINE) for name in NAMES[::3]]
    return jb.benchmark(ideas, track=[ONE, TWO], over={"budget": [1, 4]}, speedup=True, cache=False)


@pytest.mark.slow
def test_an_invalid_experiment_gets_a_page_and_no_paper(report):
    data = report.to_dict()
    data["bench_report"]["invalid"] = "The baseline is no better than a constant."
    jb.Report(data).save("run/report.json")
    assert "no better than a constant" in cli("report", "run", "--paper", code=3).stderr
    cli("report", "run")
    assert sorted(os.listdir("run")) == ["report.html", "report.json"]


@pytest.mark.parametrize("name", NAMES)
def test_users_text_stays_text(report, name):
    data = report.to_dict()
    data["bench_report"]["idea_name"] = name
    jb.Report(data).save("run/report.json")
    cli("report", "run", "--paper")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert name in html.unescape(page) and "<b>" not in page and "<i>" not in page
    assert name in summary(jb.Report(data).findings)
    assert name in re.sub(r"\\(.)", r"\1", Path("run/table.md").read_text(encoding="utf-8"))
    rows = list(csv.DictReader(Path("run/scores.csv").read_text(encoding="utf-8").splitlines()))
    assert rows[0]["name"] == "'" * name.startswith("=") + name
    assert [float(row["idea"]) for row in rows] == report.scores("idea")
    assert (
        Path("run/figure.pdf").read_bytes().startswith(b"%PDF")
        and "8 paired seeds" in Path("run/methods.md").read_text()
    )
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not installed, so the LaTeX table was not compiled")
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{run/table.tex}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    printed = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert name.replace("_", " ") in printed.replace("_", " ")  # LaTeX draws an underscore as a rule.


def test_control_characters_never_reach_the_terminal(report):
    data = report.to_dict() | {"warnings": ["\x1b[2Jgone"]}
    assert "\\x1b[2Jgone" in repr(jb.Report(data)) and "\x1b" not in repr(jb.Report(data))


@pytest.mark.parametrize("source", sorted(DATA.glob("version1/*")), ids=lambda path: path.stem)
def test_a_version_1_report_is_drawn(source):
    cli("report", shutil.copy(source, "."), "--paper")
    page = Path(f"{source.stem}.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 2 and ("the scores give" in page) == (source.stem in ("tangent", "gated_lift"))


def test_a_stored_version_2_report_opens_whole():
    cli("verify", shutil.copy(DATA / "version2.json", "."))
    cli("report", "version2.json", "--paper")
    assert jb.Report.load("version2.json").to_dict() == json.loads((DATA / "version2.json").read_text())


@pytest.mark.slow
def test_the_page_stays_small_with_hundreds_of_seeds():
    many = jb.benchmark(jb.Idea(TINY, fragile, probes=[fits]), 512, cache=False)
    assert len(report_page(many)) < 150_000


@pytest.mark.slow
def test_the_paper_files_of_a_grid_compile_and_say_what_was_done(grid):
    grid.save("run/report.json")
    files = {Path(name).name for name in cli_json("report", "run", "--paper")["files"]}
    assert {"forest.pdf", "budget.pdf", "over-budget.pdf", "validation.pdf", "tuning.pdf", "table.csv"} <= files
    table = list(csv.DictReader(Path("run/table.csv").read_text(encoding="utf-8").splitlines()))
    assert float(table[0]["a"]) == grid.results[0]["comparison"]["delta_pct"] and table[1]["budget"] == "4"
    assert float(table[0]["overall"]) == grid.overall[0]["delta_pct"]
    methods = Path("run/methods.md").read_text(encoding="utf-8")
    assert all(words in methods for words in ("1 and 4 times", "max-T", "speed-up", "8 paired seeds"))
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    figures = "".join(rf"\includegraphics{{run/{name}}}\par " for name in files if name.endswith(".pdf"))
    body = rf"\begin{{document}}\input{{run/table.tex}}{figures}\end{{document}}"
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{graphicx}" + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)


def test_the_methods_give_the_values_tried_and_count_one_epoch(report):
    far = jb.Idea(ONE, learner("far", best=1e-7), baseline=BASELINE)
    text = methods(jb.benchmark(far, cache=False).findings)
    assert float(re.search(r"For far we tried lr from (\S+)", text)[1]) < 1e-7
    data = report.to_dict()
    data["bench_report"]["budget"]["epochs"] = 1
    text = methods(jb.Report(data).findings)
    assert "for 1 epoch at" in text and "new data" not in text


def test_a_panels_title_stays_inside_the_figure(monkeypatch):
    def draw(axes, ylabel):
        axes.plot([0, 1], [0.001, 0.002])
        axes.set(title="page_blocks at budget=16", ylabel=ylabel)

    drawn = []
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *_, **__: drawn.append(figure) or figure.draw_without_rendering()
    )
    panels = [lambda axes, name=name: draw(axes, f"validation {name}") for name in ("squared error", "cross entropy")]
    drawing.Plot("curves", "", panels).render("pdf")
    assert max(axes.title.get_window_extent().x1 for axes in drawn[0].axes) <= drawn[0].bbox.x1


def test_long_units_are_wrapped_in_latex(grid):
    data = grid.to_dict()
    for result in data["results"]:
        result["details"]["metric"] = "squared error" if result["track"] == "a" else "cross entropy"
    lines = tables.grid_latex(jb.Report(data).findings).split(r"\hline")[1].strip().splitlines()
    assert [re.findall("[a-z]+ ", line) for line in lines[1:]] == [["squared ", "cross "], ["error ", "entropy "]]


@pytest.mark.slow
def test_a_grid_of_budgets_states_its_training_once_and_what_the_idea_inherits():
    grid = jb.benchmark(
        "optax:lion", 6, track=replace(LINE, baseline=jb.adamw), over={"budget": [1, 2]}, protocol="lean"
    )
    text = methods(grid.findings)
    assert text.lower().count("each run trained") == 1 and "for 6 epochs or 12 epochs at" in text
    (sentence,) = unequal_axes(grid.findings.rows[0].details)
    assert sentence.startswith("Only the baseline sets b1") and "share" not in sentence
