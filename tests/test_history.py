"""`jbench history`: its decisions on made-up scores, and the command on a real repository."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import repositories
from repositories import COMMAND, commit, git, model, script
from scipy import stats
from support import cli, write

from jbench.stats.history import judge_steps


def steps_of(scores, **options):
    return judge_steps(lambda versions, n: {i: scores[i, :n] for i in versions}, len(scores), True, **options)


def history(*words, code=0):
    return json.loads(cli("history", "--json", *words, *COMMAND, code=code).stdout)


def test_one_look_is_the_max_t_test_of_a_plain_loop():
    scores = np.random.default_rng(0).normal(size=(5, 8)) + np.array([[0], [0], [3], [3], [3]])
    changes = np.diff(scores, axis=0)
    signs = 1 - 2 * ((np.arange(256)[:, None] >> np.arange(8)) & 1)
    t = np.abs(stats.ttest_1samp(changes * signs[:, None], 0, axis=2).statistic)
    steps, left, p_value = steps_of(scores, looks={8: 0.05}), list(np.argsort(-t[0])), 0
    while left:
        p_value = max(p_value, np.mean(t[:, left].max(axis=1) >= t[0, left[0]] - 1e-9))
        assert steps[left.pop(0) + 1].p_value == pytest.approx(p_value)
    assert steps[2].practical_verdict == "harms"


def test_steps_that_were_given_up_still_count_against_those_that_go_on():
    rng = np.random.default_rng(1)
    lucky, flat = rng.normal(-0.9, 1, 16), np.tile([1.0, -1.0], 8)
    looks = {8: 0.008, 16: 0.042}
    alone = steps_of(np.cumsum([0 * flat, lucky], 0), looks=looks)[1]
    among = steps_of(np.cumsum([0 * flat, lucky, *[flat] * 19], 0), looks=looks)
    assert [len(step.after) for step in among.values()] == [16, *[8] * 19]
    assert among[1].p_value == pytest.approx(20 * alone.p_value) and among[1].p_value < 1


def test_a_step_is_real_exactly_where_its_p_is_below_five_percent():
    rng = np.random.default_rng(2)
    for _ in range(2):
        levels = np.cumsum(rng.choice([0, 0.7, 5], 8))[:, None]
        for step in steps_of(levels + rng.normal(size=(8, 64))).values():
            assert (step.p_value < 0.05) == (step.practical_verdict != "inconclusive")


def test_real_commits_are_marked_a_broken_one_is_bridged_and_stored_runs_are_kept(monkeypatch):
    calls = repositories.start(monkeypatch)
    first, hashes = git("rev-parse", "HEAD"), []
    for loss, message in ((0.9, "<script>\x1b[31m gain"), ("(", "broken"), (0.95, "loss")):
        model(loss)
        hashes.append(commit(message))
    git("switch", "--create", "side")
    write("notes", "")
    commit("not on the line")
    git("switch", "main")
    git("merge", "--no-ff", "--message", "merge", "side")
    found = history(f"{first}..HEAD", "--out", "audit")
    assert [each["commit"] for each in found["commits"]] == [*hashes, git("rev-parse", "HEAD")]
    assert [each["practical_verdict"] for each in found["commits"]] == ["helps", None, "harms", "inconclusive"]
    assert "SyntaxError" in found["commits"][1]["error"] and found["commits"][2]["against"] == hashes[0]
    total = found["total"]
    assert total["practical_verdict"] == "helps" and total["ci_low"] < -0.05 < total["ci_high"] and total["seeds"] == 8
    page = Path("audit/history.html").read_text()
    assert "&lt;script&gt;\\x1b[31m" in page and "<script" not in page and "<svg" in page

    calls.write_text("")
    assert not git("status", "--porcelain")
    model(0.8)
    commit()
    text = cli("history", f"{first}..HEAD", "--out", "audit", *COMMAND).stdout
    assert "Of 5 commits, 2 help and 1 harms." in text and "\\x1b[31m gain" in text
    runs = Counter(line.split()[0] for line in calls.read_text().splitlines())
    assert runs == {"1.0": 1, "0.9": 1, "0.95": 2, "0.8": 8}


def test_a_script_that_ignores_its_seed_gets_no_verdict_after_few_runs(blank_figures, monkeypatch):
    calls = repositories.start(monkeypatch, "loss = LOSS")
    for loss in (0.9, 0.8, 0.7):
        model(loss)
        commit()
    found = history("HEAD~3..", code=3)
    assert {each["practical_verdict"] for each in (found["total"], *found["commits"])} == {None}
    assert "ignores its seed" in found["voiding_warnings"][0] and len(calls.read_text().splitlines()) == 16


def test_max_runs_gives_the_total_first(blank_figures, monkeypatch):
    calls = repositories.start(monkeypatch)
    for loss in (0.9, 0.8):
        model(loss)
        commit()
    found = history("HEAD~2..", "--max-runs", 20)
    assert found["total"]["practical_verdict"] == "helps" and "--max-runs" in found["serious_warnings"][0]
    assert len(calls.read_text().splitlines()) <= 20


@pytest.mark.slow
def test_a_commit_that_only_ends_a_crash_has_no_verdict(blank_figures, monkeypatch):
    repositories.start(monkeypatch, "assert seed % 2")
    script()
    commit()
    found = history("HEAD~1..", "--seeds", 16, code=3)
    assert found["commits"][0]["practical_verdict"] is None and "rests on the crashes" in found["warnings"][0]


def test_bad_ranges_are_refused(monkeypatch):
    repositories.start(monkeypatch)
    commit()
    for span, message in (
        ("HEAD..HEAD~1", "no commit"),
        ("x..HEAD", "Unknown revision 'x'"),
        ("HEAD~1..", "same files"),
    ):
        assert message in history(span, code=2)["error"]
    monkeypatch.setattr("jbench.execution.scripts.git.MAX_COMMITS", 1)
    assert "has 2 commits, and the limit is 1" in history("HEAD", code=2)["error"]
    assert not Path("jbench-runs").exists()


def test_verify_recomputes_a_history(blank_figures, monkeypatch):
    repositories.start(monkeypatch)
    model(0.9)
    commit()
    found = history("HEAD~1..HEAD", "--out", "out")
    cli("verify", "out")
    found["commits"][0] |= {"p_value": 1e-4, "practical_verdict": "harms", "delta_pct": -50}
    Path("out/history.json").write_text(json.dumps(found))
    assert "3 contradiction(s)" in cli("verify", "out/history.json", code=1).stdout
