"""`new`, `check` and `train`: the commands for writing an idea."""

import re

import jax
import pytest
from support import cli, cli_json, quick_idea, write

import jbench as jb

pytestmark = pytest.mark.usefixtures("blank_figures")


def script_file(body, baseline="seed + lr"):
    return write(
        "mine.py",
        f"""
        import random, jbench as jb
        @jb.script(lr=jb.log_range(1e-4, 1e-2))
        def candidate(seed, lr):
            return {body}
        @jb.script(lr=jb.log_range(1e-4, 1e-2))
        def baseline(seed, lr):
            return dict(validation=0, test={baseline})
        idea = jb.Idea(jb.ScriptTrack("toy"), candidate, baseline)
        """,
    )


def statuses(checked, status):
    return [each["name"] for each in checked["checks"] if each["status"] == status]


def test_train_shows_one_run():
    run = cli_json("train", quick_idea(), "--set", "lr=0.05", "--seed", 2)
    assert run["setting"] == {"lr": 0.05} and run["train_curve"][-1] < run["train_curve"][0]
    assert "epoch" in cli("train", "idea.py").stdout


def test_train_shows_one_run_of_a_script_or_its_error():
    file = script_file("dict(validation=1, test=1 / (lr - 1), train_curve=[3, 2], curve_steps=[10, 20])")
    printed = " ".join(cli("train", file, "--set", "lr=3").stdout.split())
    assert re.search(r"test score 0\.50* step training loss 10 3\S* 20 2", printed), printed
    assert "ZeroDivisionError" in cli("train", file, "--set", "lr=1", code=2).stderr


@pytest.mark.parametrize(
    ("recipe", "failing"),
    [
        ("optax.adam(lr)", "effect"),
        ("optax.adam(lr * random.random())", "purity"),
        ("optax.adam(lr), lambda net, x, y: jnp.sqrt(jnp.sum(0 * net(x)))", "gradients"),
        ("optax.adam(lr), lambda net, x, y: x", "shapes"),
    ],
)
def test_check_finds_an_unsound_idea(recipe, failing):
    checked = cli_json("check", quick_idea(optimizer=recipe, top="import random, jax.numpy as jnp"), code=1)
    assert statuses(checked, "fail") == [failing]


@pytest.mark.parametrize(
    ("body", "failing", "warning"),
    [
        ("dict(validation=0, test=2 * lr)", ["seed"], []),
        ("dict(validation=0, test=random.random())", [], ["repeats", "seed"]),
        ("dict(validation=0, test=seed + lr)", ["effect"], []),
        ("dict(loss=0)", ["runs"], []),
    ],
)
def test_check_finds_an_unsound_script(body, failing, warning):
    checked = cli_json("check", script_file(body), code=1 if failing else 0)
    assert (statuses(checked, "fail"), statuses(checked, "warn")) == (failing, warning)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("optax.adam(lr), lambda net, x, y: None", "not None"),
        ("optax.adam(lr), lambda net, x, y: abs(net(x).squeeze() - y).mean()", "broadcasts n predictions"),
        ("optax.chain(optax.identity()._replace(update=lambda g, *_: [g]), optax.adam(lr))", "(updates, state)"),
    ],
)
def test_a_slip_in_a_recipe_is_named(recipe, message, monkeypatch):
    file = quick_idea(optimizer=recipe)
    detail = cli_json("check", file, code=1)["checks"][0]["detail"]
    assert message in detail and "Traceback" not in detail
    monkeypatch.setenv("JBENCH_TRACEBACK", "1")
    assert "Traceback" in cli_json("check", file, code=1)["checks"][0]["detail"]


@pytest.mark.slow
def test_a_range_that_the_recipe_ignores_is_a_warning():
    file = quick_idea(optimizer="optax.adam(0.01), lambda net, x, y: ((y - y.T - (net(x) - net(x).T)) ** 2).mean()")
    assert statuses(cli_json("check", file), "warn") == ["tuning"]
    warnings = cli_json("run", file, "--seeds", 6)["warnings"]
    assert [text.split(",")[0] for text in warnings if "every lr gave the same scores" in text] == ["For the idea arm"]


@pytest.mark.slow
def test_check_gives_the_warnings_about_a_table_before_any_experiment():
    rows = "".join(f"{i * 37 % 101 / 7},{'yes' if i in (20, 70) else 'no'}\n" for i in range(100))
    checked = cli_json("check", "optax:sgd", "--data", write("rare.csv", "a,y\n" + rows), "--target", "y")
    (warning,) = [each["detail"] for each in checked["checks"] if each["status"] == "warn"]
    assert "rare, with 2 of 100 rows" in warning


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["optimizer", "module", "loss"])
def test_a_template_inherits_the_baseline_of_a_real_track(kind):
    cli("new", "mine", "--kind", kind)
    idea = jb.load_idea("mine.py")
    track = jb.load_track(idea.track)
    assert track.baseline and idea.candidate.inherits == ["optimizer"]
    assert jax.eval_shape(lambda: jb.fit(track, idea.candidate, idea.candidate.middle(), 0)).test.shape == ()
    write("tiny.py", "from support import TINY as track")
    checked = cli_json("check", "mine.py", "--track", "tiny.py")
    assert statuses(checked, "pass") == ["shapes", "purity", "gradients", "effect", "off"]
    assert "exists" in cli("new", "mine", code=2).stderr


@pytest.mark.slow
def test_the_template_of_a_track_trains():
    cli("new", "mine", "--kind", "track")
    curve = cli_json("train", "mine.py", "--epochs", 3)["validation_curve"]
    assert curve[-1] < curve[0] and jb.load_track("mine.py").baseline


def test_the_template_of_a_script_runs_as_check_foretold():
    cli("new", "mine", "--kind", "script")
    checked = cli_json("check", "mine.py", "--seeds", 6)
    report = cli_json("run", "mine.py", "--seeds", 6, "--out", "out")
    assert {each["status"] for each in checked["checks"]} == {"pass"} and report["practical_verdict"]
    assert checked["estimate"]["runs"] == pytest.approx(report["bench_report"]["budget"]["runs_trained"], rel=0.3)
    cli("verify", "out")
