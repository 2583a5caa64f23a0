"""What must not give a script a confident verdict: stale runs, misread output, unused inputs, crashes and retries."""

import math
import os
import random
import sys
from contextlib import closing

import pytest
from support import write

import jbench as jb
from jbench.conducting import conduct
from jbench.execution.scripts.evaluator import ScriptEvaluator
from jbench.execution.scripts.outcomes import returned
from jbench.execution.scripts.printed import result_in
from jbench.execution.scripts.sources import Sources
from jbench.execution.store import ResultStore
from jbench.plugins.experiments import Experiment
from jbench.stats.no_harm import loss_of

TRACK, LR = jb.ScriptTrack("toy"), jb.log_range(1e-3, 1e-1)


def jitter(size):
    """Noise that no seed fixes, and that is the same in every run of the tests."""
    os.environ["DRAWS"] = str(int(os.environ["DRAWS"]) + 1)
    return size * math.sin(2.4 * int(os.environ["DRAWS"]))


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("DRAWS", "0")
    monkeypatch.setenv("GAIN", "0.05")


def pair(loss, **axes):
    """The idea and its baseline from `loss(is_idea, seed, budget, **axes)`, which is added to a bowl."""

    def arm(is_idea):
        def run(seed, budget, **values):
            score = 1 + 0.1 * math.log10(values.get("lr", 0.01) / 0.01) ** 2 + loss(is_idea, seed, budget, **values)
            return {"validation": score + 0.01, "test": score}

        return jb.script(run, name="new" if is_idea else "old", **axes)

    return jb.Idea(TRACK, arm(True), baseline=arm(False))


def luck(*parts):
    return random.Random(repr(parts)).gauss(0, 0.003)


def gain(is_idea, seed, budget, **values):
    return luck(is_idea, seed) - is_idea * float(os.environ["GAIN"])


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("val: 9\nval: 1.5e-1\nbest_val: 7 val/x: 7 val_acc=7", 0.15),
        ("lr=0.1,val=-2.,step=3\r\n", -2),
        ("{'val': np.float64(0.5), 'epoch': 3}", 0.5),
        ('{"eval": {"val": "0.5"}}', 0.5),
        ("\x1b[32mval\x1b[0m = tensor(0.5, device='cuda:0')", 0.5),
        ("val:      91.5%", 91.5),
        ("val: 1\nval: -nan", math.nan),
        ("val: 1\nval: 0,93", None),
        ("val: 1\nval: 1.25k", None),
        ("val: 1\nval: 3/4", None),
        ("val: 1\nval: n/a", None),
        ("val: 1\nval:\n5", None),
        ("val: 1\nval: infeasible", None),
        ("val: 1\nval: tensor([0.9, 0.5])", None),
        ("val: tensor([0.9])", 0.9),
        ("val: 2.0 -> 1.0", None),
        ("val: 1\nTraceback (most recent call last):\n  File\nMemoryError", None),
        ("Traceback (most recent call last):\nOSError\nval: 1", 1),
        ("val: 1\nException ignored in: <function>\nTraceback (most recent call last):\nOSError", 1),
        ("val: 1.2 x 10^-3", None),
        ("val: 0.5 (best val: 0.3)\nEMA val: 0.2", 0.5),
        ("Best val: 0.3", 0.3),
        ("step 10: train 1.2, val 1.5\nval 3 times", 1.5),
        ("Epoch 0: val=2.0\n│ val │ 1.0 │", None),
        ("val: 0.1234567\nsummary: val 0.12346", 0.1234567),
    ],
)
def test_a_named_score_is_the_last_one_and_is_never_misread(output, score):
    assert repr(result_in(output, "val").result.get("test")) == repr(score and float(score))


@pytest.mark.parametrize(
    "output",
    [
        "val loss: 1.0\ntrain loss: 0.5",
        "val loss 1.0, train loss 0.5",
        '{"val": {"n": 3, "loss": 1}, "train": {"loss": 0}}',
    ],
)
def test_a_name_that_several_splits_share_must_be_given_whole(output):
    assert "'train loss', 'val loss'" in result_in(output, "loss").error
    assert result_in(output, "val loss").scores == [1, 1]


def test_stdout_and_stderr_are_read_in_the_order_in_which_they_were_written(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    code = "import sys; print('loss: 2'); print('loss: 1', file=sys.stderr)"
    with closing(ScriptEvaluator(TRACK)) as evaluator:
        arm = jb.command([sys.executable, "-S", "-c", code, "{seed}"], score="loss")
        assert evaluator.evaluate(arm, [({}, 0)]).test == 1


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        ('{"validation": nan, "test": -inf}', "diverged"),
        ("{'validation': 0.5, 'test': 0.5}", "no result"),
        ('{"validation": tensor(0.5), "test": .5}', "no result"),
        ('{"validation": 0.5, "te', "no result"),
        ("Traceback (most recent call last):\nMemoryError", "no result"),
        ('{"validation": tensor(0.5), "best": {"validation": 0, "test": 0}}', "no result"),
        ("saved {'validation': 1.0, 'test': 2.0}; test: done", "finished"),
    ],
)
def test_an_earlier_line_never_stands_in_for_the_last_result(last, kind):
    outcome = result_in(f'{{"validation": 1, "test": 2}}\n{last}\n')
    assert ("diverged" if outcome.diverged else outcome.kind) == kind


def test_one_score_serves_as_both():
    one = [returned(0.5), returned({"score": 0.5}), result_in("0.5\n"), result_in("a=0.5", "a")]
    assert [each.scores for each in one] == [[0.5, 0.5]] * 4 and result_in("a=1 b=2", "a", "b").scores == [2, 1]
    assert {each.kind for each in (returned(None), returned(True), result_in("step\n3"))} == {"no result"}
    for function, expected in ((lambda seed: seed, True), (lambda seed: {"validation": 0, "test": seed}, False)):
        with closing(ScriptEvaluator(TRACK)) as evaluator:
            evaluator.evaluate(arm := jb.script(function), [({}, 0), ({}, 1)])
            assert evaluator.has_one_score(arm) == expected


def test_one_number_under_both_names_is_named():
    copied, single = (
        jb.script(f, x=[1, 2]) for f in (lambda seed, x: {"validation": seed, "test": seed}, lambda seed, x: seed)
    )
    warnings = jb.benchmark(jb.Idea(TRACK, copied, baseline=single)).warnings
    assert sum("both its validation and its test score" in text for text in warnings) == 1


def test_a_keyword_that_the_command_holds_stays_an_axis():
    arm = jb.command("train {seed} {score}", score=["a", "b"], select_by=None)
    assert arm.tuned == ["score"] and arm.build.score is None


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-3])
def test_stored_runs_are_reused_only_while_they_hold(noise, monkeypatch):
    idea = pair(lambda *given, **values: gain(*given) + jitter(noise), lr=LR)
    assert jb.benchmark(idea).practical_verdict == "helps"
    for checks in (None, 2):
        budget = jb.benchmark(idea).bench_report["budget"]
        assert budget["runs_trained"] == 0 and budget["runs_checked"] == (checks or budget["runs_checked"])
        assert ("within the noise" if noise else "very same scores") in budget["reuse"]
    monkeypatch.setenv("GAIN", "-0.05")
    report = jb.benchmark(idea)
    assert report.practical_verdict == "harms" and "differed for new" in report.bench_report["budget"]["reuse"]
    assert jb.benchmark(idea).practical_verdict == "harms"


def test_runs_from_before_a_change_are_not_vouched_for_by_runs_from_after_it(monkeypatch):
    arm = jb.script(lambda seed: float(os.environ["GAIN"]) + seed)

    def scores(*seeds):
        with closing(ScriptEvaluator(TRACK, ResultStore())) as evaluator:
            return evaluator.evaluate(arm, [({}, seed) for seed in seeds]).test.tolist()

    assert scores(0) == [0.05]
    monkeypatch.setenv("GAIN", "0.5")
    assert scores(1, 2) == [1.5, 2.5] and scores(0, 1, 2) == [0.5, 1.5, 2.5]


def test_what_no_cache_found_outdated_does_not_come_back_though_the_check_would_miss_it(monkeypatch):
    idea = pair(lambda is_idea, seed, budget: luck(is_idea, seed) + (seed == 0) * (1 + float(os.environ["GAIN"])))
    before = jb.benchmark(idea).comparison
    monkeypatch.setenv("GAIN", "1")
    after = jb.benchmark(idea, cache=False).comparison
    assert before != after and jb.benchmark(idea).comparison == after


def test_code_behind_a_shell_and_a_folder_in_the_command_are_watched():
    write("train.py", "")
    write("data/rows", "1")
    sources = Sources(jb.command("bash -c 'cd . && python train.py {seed}'"))
    before = sources.named(["python", "--data=data", "."])
    write("data/rows", "22")
    assert [path.name for path in sources.files] == ["train.py"]
    assert list(before) == ["data"] and sources.named(["python", "data"]) != before


@pytest.mark.parametrize(
    ("effect", "noise", "ignored"),
    [(0, 0, True), (0, 1e-6, True), (1e-3, 0, False), (3e-2, 1e-7, False), (1, 0, False)],
)
def test_an_ignored_seed_voids_the_verdict(effect, noise, ignored):
    report = jb.benchmark(pair(lambda new, seed, _, lr: effect * luck(seed) + jitter(noise) - 0.01 * new, lr=LR))
    assert any("ignores its seed" in text for text in report.voiding_warnings) == ignored


def test_a_fixed_seed_under_more_jitter_draws_a_warning():
    report = jb.benchmark(pair(lambda new, seed, _: jitter(5e-4) - 0.01 * new))
    assert "may ignore its seed" in report.serious_warnings[0] and not report.voiding_warnings


@pytest.mark.parametrize("asked", [{"speedup": True}, {"over": {"budget": [1, 4]}}])
@pytest.mark.parametrize(("effect", "noise"), [(0, 0), (0, 1e-3), (0.1, 1e-3)])
def test_an_ignored_budget_voids_a_speedup_and_a_trend(asked, effect, noise):
    idea = pair(lambda new, seed, budget, lr: gain(new, seed, 1) + effect / budget + jitter(noise), lr=LR)
    assert any("ignores its budget" in text for text in jb.benchmark(idea, **asked).voiding_warnings) == (not effect)


@pytest.mark.parametrize(
    ("crashes", "true_gain", "void"),
    [
        (lambda seed, lr: seed % 2 == 0, 0, True),
        (lambda seed, lr: lr > 0.004, 0, True),
        (lambda seed, lr: seed == 3, 0.05, False),
        (lambda seed, lr: lr > 0.09, 0.05, False),
    ],
)
def test_a_verdict_that_rests_on_crashes_is_void(crashes, true_gain, void):
    def loss(is_idea, seed, budget, lr):
        assert is_idea or not crashes(seed, lr)
        return 10 * luck(seed) + 0.1 * luck(seed, is_idea) - true_gain * is_idea

    report = jb.benchmark(pair(loss, lr=LR), seeds=16)
    assert report.practical_verdict == "helps"
    assert any("rests on the crashes of old" in text for text in report.voiding_warnings) == void


@pytest.mark.parametrize(
    ("loss", "margin", "seeds", "status"),
    [(0.01, 1.4, 16, "ruled out"), (0.05, 1, 8, "exceeded"), (-0.05, 0.01, 8, "ruled out")],
)
def test_no_harm_adds_seeds_until_the_loss_is_settled_though_a_smaller_one_is_significant(loss, margin, seeds, status):
    idea = pair(lambda is_idea, seed, _: luck(is_idea, seed) + loss * is_idea)
    report, _ = conduct(Experiment(ideas=[idea], seeds="auto", margin=margin, require="no-harm"))
    comparison = report.findings.rows[0].result.comparison
    assert (comparison.n_pairs, loss_of(margin, comparison)) == (seeds, status) and comparison.p_value < 0.008


def test_an_arm_that_trains_longer_is_named():
    def run(seed, steps):
        return {"score": 1 / steps + luck(seed) / 10, "curve_steps": [1, steps]}

    longer, usual = (jb.script(run, steps=[steps]) for steps in (400, 100))
    assert "4 times as many steps" in jb.benchmark(jb.Idea(TRACK, longer, baseline=usual)).serious_warnings[0]


def test_a_later_seed_says_that_it_is_not_the_first_try():
    said = [" ".join(jb.benchmark(pair(gain), seed=seed).serious_warnings) for seed in (3, 0, 3, 7)]
    assert ["first try" in each for each in said] == [False, True, False, True] and "--seed 3, 0." in said[3]
