import json
import shlex
import shutil
from pathlib import Path

import pytest
from support import DATA, cli, cli_json, quick_idea, scores, script_idea, write

from jbench.cli import screen
from jbench.experiment import screening
from jbench.plugins.command_lines import parse
from jbench.reporting import folders

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_the_summary_leads_with_the_answer_and_fits_a_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli(
        "run", quick_idea(optimizer="optax.adam(lr * (lr < 0.01))"), "--require", "helps", code=1
    ).stdout.splitlines()
    assert lines[0].startswith("HARMS") and len(lines) < 24 and Path(lines[-1].split()[-1]).is_file()


def test_json_is_alone_on_stdout_and_the_reports_command_repeats_it():
    name = quick_idea("my idea; true.py", top="print('chatter')")
    report = cli_json("run", name, "--seeds", 6, "--seed", 3, "--set", "lr=0.01,0.03", "--epochs", 9, "--out", "a")
    assert report == json.loads(Path("a/report.json").read_text()) and report["bench_report"]["budget"]["epochs"] == 9
    assert scores(cli_json(*shlex.split(report["how_to_run"])[1:])) == scores(report)


def test_only_the_same_experiment_overwrites_a_report():
    arguments = ("run", script_idea("idea"), "--out", "a", "--seeds")
    cli(*arguments, 6), cli(*arguments, 8)
    kept = Path("a/report.json").read_bytes()
    for different in ((6,), (8, "--seed", 1), (8, "--set", "lr=0.1")):
        assert "--force" in cli(*arguments, *different, code=2).stderr
    script_idea("idea", "saving=2")
    cli(*arguments, 8, code=2)
    assert Path("a/report.json").read_bytes() == kept
    cli(*arguments, 8, "--force")
    assert Path("a/report.json").read_bytes() != kept


@pytest.mark.slow
def test_a_jax_idea_is_the_same_experiment_until_its_code_changes():
    arguments = ("run", quick_idea(), "--out", "a", "--seeds")
    cli(*arguments, 6), cli(*arguments, 8)
    quick_idea(optimizer="optax.sgd(lr)")
    assert "--force" in cli(*arguments, 8, code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message", "code"),
    [
        ("rotatonal", "nearest: rotational", 2),
        ("rotational:adma", "nearest: adam", 2),
        ("rotational --track tabluar", "nearest: tabular", 2),
        ("rotational --set alhpa=1", "nearest: alpha", 2),
        ("rotational --set alpha=big", "takes numbers", 2),
        ("rotational --set track.nois=1", "nearest: noise", 2),
        ("rotational --set track.n_train=-4", "whole number", 2),
        ("rotational --seeds 1000000", "100,000", 2),
        ("rotational --seeds 5", "at least 6", 3),
        ("rotational --target y", "--data", 2),
        ("rotational --chunk 0", "chunk", 2),
        ("koopman --track tabular", "recurrent track", 2),
        ("rotational --over budget=0", "above 0", 2),
        ("rotational --over momentum=1,2", "an axis that all arms have", 2),
        ("rotational --epochs 2 --steps 5", "one of them", 2),
        ("rotational --suite tabels", "tables", 2),
        ("missing.py", "no file missing.py", 2),
    ],
)
def test_bad_input(arguments, message, code):
    assert message in cli("run", *arguments.split(), code=code).stderr


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"top": "1 / 0"}, "line 3\n    1 / 0"),
        ({"top": "def ("}, "line 3"),
        ({"optimizer": "optax.adam(lr, oops=1)"}, "line 6"),
    ],
)
def test_an_error_in_the_users_file_shows_that_line_alone(options, place):
    message = cli("run", quick_idea(**options), code=2).stderr
    assert f"idea.py, {place}" in message and len(message.splitlines()) == 3


def test_list_shows_variants():
    assert "tangent:equivariant" in cli("list").stdout


def test_a_flag_that_is_given_twice_is_named():
    assert "--seed is given twice" in cli("run", "rotational", "--seed", 1, "--seed=2", code=2).stderr
    assert "--track is given twice" in cli("train", "rotational", "--track", "a", "--track", "b", code=2).stderr
    assert "lr twice" in cli("run", "rotational", "--set", "lr=1", "--set", "lr=2", code=2).stderr


def test_an_exit_in_the_users_code_passes_no_requirement():
    file = quick_idea(optimizer="sys.exit(0)", top="import sys")
    assert "exit" in cli("run", file, "--require", "helps", code=2).stderr


def test_a_data_file_takes_track_options():
    write("table.csv", "a,y\n" + "".join(f"{i % 7}.5,{i % 7}.{i}\n" for i in range(40)))
    experiment = parse(
        {"idea": "optax:adam", "data": "table.csv", "reading": {"target": "y"}, "set": ["track.width=8"]}
    )
    assert tuple(experiment.build_track("", {}).model.hidden) == (8, 8)
    assert (
        "depht"
        in cli("run", "optax:adam", "--data", "table.csv", "--target", "y", "--set", "track.depht=3", code=2).stderr
    )


def test_a_stored_screen_opens_and_keeps_its_identity():
    shutil.copy(DATA / "screen1.json", write("old/screen.json", ""))
    cli("report", "old")
    assert "optax:lion" in Path("old/screen.html").read_text(encoding="utf-8")
    names = ("optax:lion", "optax:sgd", "optax:nadam")
    entries = [{"idea": name, "source": name, "track": "", "asked": ""} for name in names]
    asked = screen._as_first_stored(
        {"reading": {}, "set": None, "seeds": 8, "seed": 0, "protocol": None, "steps": None}
    )
    assert (
        folders.screen_identity([entries, asked], []) == json.loads((DATA / "screen1.json").read_text())["experiment"]
    )


@pytest.mark.slow
def test_a_screen_goes_on_past_crashes_and_hangs():
    same = script_idea("baseline", "saving=1", "same.py")
    script_idea("good", "saving=2", "ideas/good.py")
    script_idea("worse", "saving=0.5", "ideas/worse.py")
    write("ideas/broken.py", "raise RuntimeError('oops')")
    write("ideas/helper.py", "X = 1")
    write("ideas/a_crash.py", "import os; os._exit(7)")
    write("ideas/z_hang.py", "import time; time.sleep(999)")
    result = cli_json("screen", "ideas", same, "--seeds", 8, "--out", "out", "--timeout", 6)
    rows = {row["idea"]: row for row in result["results"]}
    assert [(name, row["practical_verdict"]) for name, row in rows.items()][:3] == [
        ("good", "helps"),
        ("same", "inconclusive"),
        ("worse", "harms"),
    ]
    assert "oops" in rows["broken"]["error"] and "7" in rows["a_crash"]["error"] and "hung" in rows["z_hang"]["error"]
    assert result["skipped"] == ["helper"] and len(result["attempts"]) == 8
    assert cli_json("verify", Path("out", rows["good"]["report"]))["ok"] and Path("out/screen.html").is_file()


@pytest.mark.slow
def test_a_screen_of_jax_ideas_takes_a_baseline_and_stores_its_runs():
    weak = write("weak.py", "from support import *\nidea = jb.Idea(LINE, capped.over(ceiling=[0.01]))")
    arguments = (quick_idea("good.py", "optax.adam(lr)"), "--baseline", weak, "--seeds", 10)
    (row,) = cli_json("screen", *arguments)["results"]
    again = cli_json("run", *arguments)["bench_report"]
    assert (row["practical_verdict"], row["p_value"]) == ("helps", again["comparison"]["p_value"])
    assert again["budget"]["runs_trained"] == 0


def test_a_screens_verdict_needs_the_corrected_p_of_the_confirmation():
    confirmations = {"a": 0.001, "b": 0.03, "c": 0.04}

    def attempt(row, seeds, preliminary):
        p = 0.01 if preliminary else confirmations[row["idea"]]
        return {"comparison": {"p_value": p, "delta_mean": -1, "delta_pct": -1, "lower_is_better": True}}

    result = screening.screen([{"idea": name, "track": "t"} for name in confirmations], attempt, seeds=6)
    assert [row["practical_verdict"] for row in result["results"]] == ["helps", "inconclusive", "inconclusive"]
    assert 2 / 2 ** result["confirming_seeds"] < 0.05 / 3
