"""Several ideas and conditions in one experiment, on scripts whose answers are known."""

import json
import shlex

import pytest
from learners import BASELINE, CALLS, ONE, TWO, learner
from support import LINE, assert_fits_the_schema, capped, cli, cli_json, script_idea, write

import jbench as jb
from jbench.reporting.verification import verify

pytestmark = pytest.mark.usefixtures("blank_figures")

FASTER, PLACEBO, EARLY = learner("faster", saving=1.35), learner("placebo"), learner("early", late=0.05)


def run(*arms, baseline=BASELINE, **options):
    ideas = [jb.Idea(ONE, arm, baseline=baseline) for arm in arms]
    report = jb.benchmark(ideas, **{"cache": False} | options)
    assert_fits_the_schema(report)
    assert not verify(report).failures
    return report


def test_a_known_speed_up_is_found():
    report = run(FASTER, speedup=True, seeds=16)
    found = report.results[0]["speedup"]
    assert found["steps"] == pytest.approx(1.35, abs=0.05) and found["ci_low"] < 1.35 < found["ci_high"]
    assert "speed-up" in repr(report) and report.bench_report["idea"]["flops"] is None


def test_a_gain_that_reverses_is_called_so_and_a_placebo_is_not_found():
    report = run(FASTER, PLACEBO, EARLY, track=[ONE, TWO], over={"budget": [4, 1]})
    faster, placebo, early = report.overall
    assert [each["practical_verdict"] for each in (faster, placebo)] == ["helps", "inconclusive"]
    assert early["trend"] == {"budget": "reverses"} and faster["trend"]["budget"] != "reverses"
    assert early["harms_in"] == ["a at budget=4", "b at budget=4"] and report.best == "faster"
    assert len(repr(report).splitlines()) < 25 and repr(report).startswith("MIXED: Of 3 ideas, faster beats")
    assert len(report.to_frame()) == 12 * 8 and report.scores("idea", row=0) != report.scores("idea", row=1)


def test_a_condition_does_not_depend_on_the_others_and_the_baseline_is_trained_once():
    CALLS.clear()
    alone = run(FASTER, track=[TWO], over={"budget": [2]})
    for_one = CALLS.count("baseline")
    CALLS.clear()
    both = run(PLACEBO, FASTER, track=[TWO], over={"budget": [2]})
    assert CALLS.count("baseline") == for_one
    wide = run(PLACEBO, FASTER, track=[ONE, TWO], over={"budget": [1, 2]})
    assert alone.comparison == both.results[1]["comparison"] == wide.results[-1]["comparison"]


@pytest.mark.slow
def test_a_grid_grows_in_its_folder_and_trains_only_what_is_new():
    first, second = script_idea("first", "saving=1.3"), script_idea("second")
    small = cli_json("run", first, "--over", "budget=1,2", "--out", "out")
    grown = cli_json("run", first, second, "--over", "budget=1,2", "--out", "out")
    before, now = small["bench_report"]["budget"], grown["bench_report"]["budget"]
    assert now["runs_reused"] >= before["runs_trained"] > now["runs_trained"] > 0
    assert "--force" in cli("run", second, "--over", "budget=1,2", "--out", "out", code=2).stderr
    assert cli_json(*shlex.split(grown["how_to_run"])[1:])["overall"] == grown["overall"]
    assert cli_json("verify", "out", "--rerun")["ok"]


def test_an_idea_that_harms_somewhere_says_so_and_fails_the_requirement():
    file = script_idea("early", "saving=1.15, late=0.05")
    result = cli("run", file, "--over", "budget=0.25,1,8", "--require", "helps", code=1)
    assert result.stdout.startswith("MIXED: early beats") and "but harms on a at budget=8" in result.stdout
    assert "runs" in result.stderr.splitlines()[0] and "they take about" in result.stderr


@pytest.mark.slow
def test_auto_adds_seeds_until_every_idea_is_settled():
    assert run(FASTER, track=[ONE, TWO], seeds="auto").results[0]["comparison"]["n_pairs"] == 8
    assert {row["comparison"]["n_pairs"] for row in run(FASTER, PLACEBO, seeds="auto").results} == {64}


def test_over_an_axis_fixes_it_in_all_arms():
    arms = [learner(name, shift=[0.0]) for name in ("idea", "baseline")]
    report = run(arms[0], baseline=arms[1], over={"shift": [0.0, 1.0]})
    means = [(row["comparison"]["baseline_mean"], row["comparison"]["idea_mean"]) for row in report.results]
    assert means[1] == pytest.approx([mean + 1 for mean in means[0]], abs=0.01)


def test_over_a_track_option_is_one_track_at_several_sizes_and_a_folder_is_a_suite():
    for name in "cd":
        track = f"def make(size=1, other=0):\n    return jb.ScriptTrack({name!r}, notes=[f'size {{size}}'])\n"
        write(f"suite/{name}.py", f"import jbench as jb\n{track}")
    report = cli_json(
        "run", script_idea("mine"), "--suite", "suite", "--over", "track.size=1,2", "--set", "track.other=3"
    )
    found = [(row["track"], row["at"]["track.size"], row["details"]["data_notes"]) for row in report["results"]]
    assert found == [(f"{name}:other=3", size, [f"size {size}"]) for name in "cd" for size in (1, 2)]


def test_the_summary_names_what_only_one_arm_has():
    def said(idea, baseline, off=None):
        report = jb.benchmark(
            jb.Idea(ONE, learner("idea", **idea), learner("baseline", **baseline), off=off), cache=False
        )
        return " ".join(repr(report).split())

    assert "Only the idea tunes decay" in said({"decay": [0.0, 0.1]}, {})
    assert "Only the baseline sets decay (0.1)" in said({}, {"decay": [0.1]})
    assert "differ in decay: 0.1 for the idea, and 0" in said({"decay": [0.1]}, {"decay": [0.0]})
    assert "ablation does not tune decay" in said({"decay": [0.0, 0.1]}, {"decay": [0.0, 0.1]}, {"decay": 0.1})


@pytest.fixture(scope="module")
def two_with_speed_ups():
    return run(FASTER, PLACEBO, speedup=True)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("overall", 0, "p_value"), 0.001),
        (("overall", 1, "helps_in"), ["a"]),
        (("results", 0, "speedup", "steps"), 2.0),
        (("results", 1, "practical_verdict"), "harms"),
        (("results", 0, "details", "baseline_budgets", 1, "per_seed", 0), 0.5),
        (("results", 1, "details"), None),
        (("verdict",), "All is well."),
        (("best",), "placebo"),
    ],
)
def test_verify_recomputes_a_grid(path, value, two_with_speed_ups):
    changed = node = two_with_speed_ups.to_dict()
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    assert cli_json("verify", write("changed.json", json.dumps(changed)), code=1)["failures"]


@pytest.mark.slow
def test_a_jax_budget_is_a_multiple_of_the_epochs():
    idea = jb.Idea(LINE, capped.over(ceiling=[0.01]))
    grid = jb.benchmark(idea, 6, over={"budget": [1, 2]})
    assert grid.scores("idea", row=1) == jb.benchmark(idea, 6, epochs=2 * LINE.epochs).scores("idea")
