"""Ablations of several parts, and a report's frames and figure."""

import math
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
from learners import BASELINE, ONE, TWO, learner
from made_up import Formula
from matplotlib.figure import Figure
from support import DATA, LINE, capped, cli, cli_json, write

import jbench as jb
from jbench.plugins import assembly
from jbench.reporting.rendering.pages import report_page
from jbench.reporting.verification import verify
from jbench.stats.overall import Cell, judge_each

pytestmark = pytest.mark.usefixtures("blank_figures")
# A learner adds its other axes to its loss, so the first part saves 0.05, the second nothing, and the third costs.
WHOLE = learner("whole", good=[-0.05], idle=[1e-9], bad=[0.02])
ABLATED = jb.Idea(ONE, WHOLE, baseline=BASELINE, parts={"good": 0.0, "idle": 0.0, "bad": 0.0})


@pytest.fixture(scope="module")
def report():
    return jb.benchmark(ABLATED, cache=False)


def test_a_part_that_matters_helps(report):
    parts = report.parts.set_index("part")
    assert parts.practical_verdict["good"] == "helps" and parts.practical_verdict["bad"] == "harms"
    assert abs(parts.delta_pct["idle"]) < 1e-5
    lacking = np.mean(report.scores("without good"))
    assert parts.delta_pct["good"] == pytest.approx(100 * (np.mean(report.scores("idea")) / lacking - 1))
    assert parts.ci_low_pct["good"] < -5 / lacking < parts.ci_high_pct["good"]
    assert all("stand in for each other" in " ".join(text.split()) for text in (repr(report), report_page(report)))
    assert not verify(report).failures
    data = report.to_dict()
    data["bench_report"]["parts"][2]["practical_verdict"] = "helps"
    assert [each["field"] for each in verify(jb.Report(data)).failures] == ["parts[2].practical_verdict"]


def test_parts_that_do_nothing_share_one_error_rate():
    rng, found = np.random.default_rng(0), 0
    for whole, *others in rng.normal(10, 1, (300, 6, 8)):
        verdicts = judge_each([Cell("part", {}, lacking, whole, True) for lacking in others])
        found += any(verdict != "inconclusive" for verdict, _ in verdicts)
    assert 4 <= found <= 26  # 15 are expected, and about 55 without correction.


def test_a_grid_has_each_rows_parts_and_runs():
    grid = jb.benchmark([ABLATED, jb.Idea(ONE, learner("plain"), baseline=BASELINE)], track=[ONE, TWO], cache=False)
    assert grid.parts[["track", "part"]].values.tolist() == [[track, part] for track in "ab" for part in ABLATED.parts]
    assert set(grid.trials().name) == {"whole", "plain"} and len(grid.curves("baseline", row=3)) == 8 * 3
    assert "whole on b" in repr(grid) and not verify(grid).failures
    with pytest.raises(jb.JbenchError, match="row=0 to 3"):
        grid.curves()


@pytest.mark.parametrize("parts", [["good"], {"god": 0.0}, {1: 0.0}])
def test_bad_parts_are_refused_at_once(parts):
    with pytest.raises(jb.JbenchError, match="parts gives each axis|god"):
        jb.Idea("tabular", capped, parts=parts)


@pytest.mark.parametrize("protocol", ["studies", "lean", "classic"])
def test_trials_are_the_runs_that_were_made(protocol, monkeypatch):
    formula = Formula(lambda x: math.nan if x > 1 else x**2, noise=0.01)
    monkeypatch.setattr(assembly, "evaluator_for", lambda *_: formula)
    jb.benchmark(
        jb.Idea(ONE, learner("new"), baseline=BASELINE), "auto" if protocol == "lean" else 8, protocol=protocol
    ).save("report.json")
    trials = jb.Report.load("report.json").trials()
    assert list(trials) == ["arm", "seed", "lr", "validation", "test"] and set(trials.arm) == {"baseline", "idea"}
    assert set(zip(trials.lr, trials.seed, strict=True)) == {(setting["lr"], seed) for setting, seed in formula.runs}
    assert not trials.duplicated(["arm", "seed", "lr"]).any()
    expected = [formula.score(BASELINE, {"lr": lr}, seed) for lr, seed in zip(trials.lr, trials.seed, strict=True)]
    np.testing.assert_array_equal(trials.test, expected)


def test_the_trials_of_finished_runs_are_the_files_rows():
    rows = [
        [arm, seed, lr, 1 + lr + seed / 8, 2 + seed / 4] for arm in "ab" for seed in range(10, 16) for lr in (0.25, 0.5)
    ]
    write("runs.csv", "\n".join(["arm,seed,lr,val,test", *(",".join(map(str, row)) for row in rows)]))
    cli("compare", "runs.csv", "--baseline", "a", "--score", "test", "--select-by", "val", "--out", "run")
    found = jb.Report.load("run").trials().replace({"baseline": "a", "idea": "b"})
    assert found.values.tolist() == rows


def test_curves_and_data_are_those_of_each_seeds_run():
    arm = capped.over(lr=[0.01])
    report = jb.benchmark(jb.Idea(LINE, arm, baseline=arm), 6, protocol="lean", cache=False)
    seed = report.to_frame().seed[4]
    curve = report.curves("idea").query("seed == @seed")
    np.testing.assert_allclose(curve.train, jb.sweep(LINE, arm, [{}], seeds=[seed]).train_curve[0, 0], rtol=1e-3)
    assert curve.step.iloc[-1] == report.bench_report["budget"]["steps"]
    (_, y), _, (_, y_test) = report.data(seed)
    constant = report.bench_report["constant"]["per_seed"][4]
    assert np.mean((y_test - y.mean()) ** 2) == pytest.approx(constant, rel=1e-4)
    with pytest.raises(jb.JbenchError, match="no seed 99"):
        report.data(99)


def test_what_a_report_lacks_is_named(report):
    for ask, words in (
        (lambda: report.data(0), "their own data"),
        (lambda: report.curves("without god"), "without good"),
        (jb.Report(report.to_dict()).curves, "A saved report"),
        (jb.Report.load(DATA / "version2.json").trials, "earlier release"),
    ):
        with pytest.raises(jb.JbenchError, match=words):
            ask()
    assert jb.Report.load(DATA / "version2.json").parts.part.empty
    assert pickle.dumps(report)  # So a pool of processes can return one.


def test_a_report_draws_itself(report):
    axes = Figure().subplots()
    assert report.plot(axes) is axes and axes.get_legend()
    assert list(axes.lines[1].get_ydata()) == sorted(report.comparison["per_seed_diffs"])
    cell = jb.Report(report.to_dict() | {"warnings": ["<b>x"], "serious_warnings": ["<b>x"]})._repr_html_()
    assert "HELPS" in cell and "&lt;b&gt;x" in cell and cell.count("<img") == 1


def test_the_command_that_repeats_a_run_works_from_another_folder(monkeypatch):
    write("ideas/mine.py", "import jbench as jb, learners as of\nidea = jb.Idea(of.ONE, of.learner('a'), of.BASELINE)")
    first = cli_json("run", "ideas/mine.py", "--out", "run")
    monkeypatch.chdir(Path("run").absolute())
    assert cli_json(*shlex.split(first["how_to_run"])[1:])["overall"] == first["overall"]
