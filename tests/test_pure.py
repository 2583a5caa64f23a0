"""Pure arms, the independent protocol, one score and the log scale, from end to end."""

import json
import math
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from made_up import Formula, arm
from scipy import stats
from support import ROOT, cli, cli_json, write

import jbench as jb
from jbench.experiment.design import Design, tune
from jbench.experiment.fairness import scatter_ratio
from jbench.reporting.verification import verify

LR = jb.log_range(1e-4, 1e-1)


def descent(key, lr, budget, speed=1.0):
    """A power law in the budget, with a bowl in the rate."""
    weights = jax.random.uniform(key, (3,))
    loss = (1 + 0.1 * weights[0] + jnp.log10(lr / 3e-3) ** 2) * (speed * budget) ** -0.5
    return {"validation": loss, "test": 1.1 * loss, "weights": lr * weights, "key": key, "activation": jnp.tanh}


PLAIN = jb.pure(lambda key, lr, budget: descent(key, lr, budget), name="plain", lr=LR)
QUICK = jb.pure(lambda key, lr, budget: descent(key, 5 * lr, budget, speed=1.5), name="quick", lr=LR)


def test_a_pure_arm_gets_a_verdict_its_outputs_a_probe_and_a_speedup():
    @jb.probe("The weights are small", size=jb.below(1))
    def small(run):
        return {"size": jb.probes.norm(run.outputs["weights"]) / run.hp["lr"] / 9}

    idea = jb.Idea(jb.ScriptTrack("toy", scale="log", protocol="lean"), QUICK, PLAIN, probes=[small])
    report = jb.benchmark(idea, speedup=True, out="run")
    assert (report.practical_verdict, report.mechanism_ok, report.bench_report["protocol"]) == (
        "helps",
        1,
        "independent",
    )
    assert report.results[0]["speedup"]["steps"] == pytest.approx(1.5, rel=0.03) and not verify(report).failures
    outputs = report.outputs("baseline")
    for row in report.rows()[:2]:
        by_hand = PLAIN(jax.random.key(row["seed"]), row["baseline_lr"], 1.0)
        np.testing.assert_allclose(outputs["weights"][row["seed"]], by_hand["weights"], rtol=1e-5)
        assert row["baseline"] == pytest.approx(float(by_hand["test"]), rel=1e-5)
        assert outputs["key"][row["seed"]] == by_hand["key"] and outputs["activation"] is jnp.tanh
    logs = np.log(report.scores("idea")) - np.log(report.scores("baseline"))
    assert report.comparison["delta_pct"] == pytest.approx(100 * math.expm1(logs.mean()))
    assert report.overall[0]["delta_pct"] == pytest.approx(report.comparison["delta_pct"])
    assert report.bench_report["idea"]["mean"] == pytest.approx(stats.gmean(report.scores("idea")))
    assert "geometric" in Path("run/report.html").read_text(encoding="utf-8")


def test_an_arm_ties_with_its_copy_and_its_runs_serve_in_either_role():
    copy = jb.pure(lambda key, lr, budget: descent(key, lr, budget), name="copy", lr=LR)
    assert not any(jb.benchmark(copy, baseline=PLAIN).comparison["per_seed_diffs"])
    there, back = jb.benchmark(QUICK, baseline=PLAIN), jb.benchmark(PLAIN, baseline=QUICK, lower_is_better=True)
    assert back.bench_report["budget"]["runs_trained"] == 0 and there.scores("idea") == back.scores("baseline")


def test_one_score_is_that_of_a_fresh_seed_which_both_arms_share():
    fixed = jb.pure(lambda key: jax.random.uniform(key), name="fixed")
    tuned = jb.pure(lambda key, lr: {"score": fixed(key) + (jnp.log10(lr) + 2) ** 2}, name="tuned", lr=LR)
    report = jb.benchmark(tuned, baseline=fixed)
    own_seeds = [float(fixed(jax.random.key(seed))) for seed in range(8)]
    np.testing.assert_allclose(report.bench_report["idea"]["per_seed_validation"], own_seeds, atol=0.01)
    np.testing.assert_allclose(report.scores("idea"), report.scores("baseline"), atol=0.01)
    assert not np.allclose(report.scores("idea"), own_seeds, atol=0.1) and "no held-out data" in report.limitations
    twice = jb.pure(lambda key: {"validation": 2 * fixed(key), "test": 2 * fixed(key)})
    assert jb.benchmark(twice, baseline=fixed).scores("baseline") == own_seeds
    assert jb.benchmark(twice, baseline=twice).bench_report["one_score"]


def by_key(key):
    return jax.random.normal(key)


@pytest.mark.parametrize(
    ("function", "space", "message"),
    [
        (lambda key: float(by_key(key)), {}, "jbench.script"),
        (lambda key, lr: by_key(key) * (2 if lr > 1 else 1), {"lr": [0.1, 2.0]}, "static"),
        (lambda key: jax.random.normal(key, (4,)), {}, r"shape \(4,\)"),
        (lambda key: {"loss": by_key(key)}, {}, '"validation" and "test"'),
        (lambda key, lr: {"score": lr, "noise": by_key(key)}, {"lr": LR}, "does not depend on its key"),
        (lambda key, lr: by_key(key), {"lr": LR}, "does not depend on lr"),
        (lambda key, depth: by_key(key), {"depth": [1, 2]}, "does not depend on depth"),
        (lambda lr: lr, {"lr": LR}, "takes no key"),
    ],
)
def test_a_bad_function_is_refused_before_anything_trains(function, space, message):
    with pytest.raises(jb.JbenchError, match=message):
        jb.benchmark(jb.pure(function, **space), baseline=jb.pure(by_key))


def test_an_ignored_budget_and_a_score_below_zero_on_a_log_scale_are_refused():
    deaf = jb.pure(lambda key, budget: by_key(key), name="deaf")
    with pytest.raises(jb.JbenchError, match="trains alike at budget=2"):
        jb.benchmark(deaf, baseline=deaf, speedup=True)
    with pytest.raises(jb.JbenchError, match="above zero"):
        jb.benchmark(deaf, baseline=deaf, scale="log")


def test_huge_outputs_cost_nothing_until_they_are_asked_for():
    huge = jb.pure(lambda key: {"score": by_key(key), "all": jnp.full((2**20, 2**12), by_key(key))}, name="huge")
    report = jb.benchmark(huge, baseline=jb.pure(by_key))
    with pytest.raises(jb.JbenchError, match="16.00 GiB a seed"):
        report.outputs()


def test_a_ceiling_is_named_and_more_seeds_are_not_advised():
    def capped(shift):
        return jb.pure(lambda key: jnp.minimum(200.0, 201 + by_key(jax.random.fold_in(key, shift))))

    text = str(jb.benchmark(capped(1), 16, baseline=capped(2), lower_is_better=False))
    assert "ceiling" in text and "would take about" not in text


def script(name, curvature=3.0, noise=0.01, best=3e-3):
    def run(seed, lr):
        loss = 1 + curvature * math.log10(lr / best) ** 2 + np.random.default_rng([seed, hash(lr)]).normal(0, noise)
        return {"validation": loss, "test": loss + 1}

    return jb.script(run, name=name, lr=LR)


@pytest.mark.parametrize("protocol", ["lean", "studies"])
def test_a_flat_optimum_sends_a_shared_pilot_to_the_independent_protocol(protocol):
    for curvature, is_flat in ((0.005, True), (0.5, False)):
        report = jb.benchmark(script("a", curvature, best=1e-2), baseline=script("b", curvature), protocol=protocol)
        assert any("--protocol independent" in each for each in report.warnings) == is_flat


@pytest.mark.parametrize("protocol", ["lean", "studies", "independent"])
def test_divergence_by_chance_warns_of_a_pilot_and_a_cliff_does_not(protocol):
    steady = script("steady", 0.5)

    def failing(fails):
        return jb.script(
            lambda seed, lr: dict.fromkeys(steady(seed, lr), math.nan) if fails(lr) else steady(seed, lr), lr=LR
        )

    for fails, warns in ((lambda lr: hash(lr) % 7 < 2, protocol != "independent"), (lambda lr: lr > 4e-3, False)):
        report = jb.benchmark(failing(fails), baseline=steady, protocol=protocol, cache=False)
        assert any("by chance" in each for each in report.warnings) == warns


def test_an_arm_that_scatters_more_and_an_optimum_outside_the_range_are_named():
    def warnings(idea):
        return " ".join(jb.benchmark(idea, 16, baseline=script("b", 0.01), protocol="independent").warnings)

    assert "idea's trials scatter" in warnings(script("a", 0.01, noise=0.025))
    assert "not bracketed" in warnings(script("a", best=30.0))


def test_equal_scatter_is_seldom_taken_for_unequal_and_twice_as_much_mostly_is():
    lines = np.random.default_rng(0).normal(size=(500, 2, 16, 7)) + np.linspace(-1, 2, 7) ** 2
    assert np.mean([scatter_ratio(own, theirs) is not None for own, theirs in lines]) < 0.025
    assert np.mean([scatter_ratio(2 * own, theirs) is not None for own, theirs in lines]) > 0.8


def test_a_round_of_all_seeds_is_one_batch_and_more_seeds_change_none_before_them():
    evaluator, design = Formula(lambda x: 10 * x**2), Design(8, protocol="independent")
    rate = arm(lr=LR)
    first = tune(evaluator, rate, design, 8, rate, "baseline")
    assert (
        list(map(len, evaluator.batches)) == [56] * 3 == [design.tuner.cost(design.search(rate, 8, rate, "")) / 3] * 3
    )
    more = tune(evaluator, rate, design, 16, rate, "baseline", first)
    assert more.picks == tune(evaluator, rate, design, 16, rate, "baseline").picks and more.picks[:8] == first.picks


IDEA = """
import jax, jax.numpy as jnp, jbench as jb
from jax import lax
from jax.sharding import Mesh
def train(key, lr, momentum):
    w = jax.random.normal(key, (8, 4))
    {constraint}
    def step(state, _):
        w, velocity = state
        velocity = momentum * velocity + jnp.tanh(w)
        return (w - lr * velocity, velocity), None
    return jnp.mean(jax.lax.scan(step, (w, 0 * w), length=5)[0][0] ** 2)
arms = [jb.pure(train, name=f"m{{m}}", lr=jb.log_range(0.01, 1), momentum=[m], batched={batched}) for m in (0.5, 0.0)]
idea = jb.Idea(jb.ScriptTrack("toy"), *arms)
"""
SHARDED = "w = lax.with_sharding_constraint(w, jax.NamedSharding(Mesh(jax.devices(), 'x'), jax.P('x')))"


@pytest.mark.slow
def test_the_commands_serve_a_pure_arm_and_four_devices_give_the_same_scores(blank_figures):
    write("idea.py", IDEA.format(constraint="", batched=True))
    write("sharded.py", IDEA.format(constraint=SHARDED, batched=False))
    report = cli_json("run", "idea.py", "--out", "run")
    cli("verify", "run", "--rerun")
    assert cli_json("check", "idea.py")["estimate"]["runs"] >= 2 * 8 * 21
    assert cli_json("train", "idea.py")["test"] > 0
    assert cli_json("calibrate", "idea.py", "--experiments", 2)["protocol"] == "independent"
    on_four = """
import jax, json, jbench as jb
jax.config.update("jax_num_cpu_devices", 4)
print(json.dumps([jb.benchmark(name, cache=False).scores("idea") for name in ("idea.py", "sharded.py")]))
"""
    batched, sharded = json.loads(subprocess.check_output([sys.executable, "-c", on_four]))
    assert batched == report["bench_report"]["idea"]["per_seed"]
    np.testing.assert_allclose(sharded, batched, rtol=1e-3)


@pytest.mark.parametrize("name", ["pinn_equinox", "nnx_loop"])
def test_an_example_learns(name):
    if name == "pinn_equinox":
        pytest.importorskip("equinox")
    run = cli_json("train", ROOT / "examples" / f"{name}.py", "--chunk", 1)
    assert np.mean(run["train_curve"][-20:]) < 0.8 * np.mean(run["train_curve"][:3]) and run["test"] < 1
    assert len(run["probes"]) == (name == "pinn_equinox")


def test_the_examples_are_short():
    assert all(len(path.read_bytes().splitlines()) < 60 for path in (ROOT / "examples").glob("*.py"))


def test_a_seed_on_which_every_trial_diverges_is_not_scored_afresh():
    def plain(key, lr):
        fails = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.2)
        return jnp.where(fails, jnp.nan, 1 + 0.1 * jnp.log10(lr / 0.003) ** 2 + 0.05 * jax.random.normal(key))

    space = {"lr": jb.log_range(1e-4, 1e-1)}
    placebo = jb.pure(lambda key, lr: plain(key, 10 * lr), **space)
    report = jb.benchmark(placebo, 32, baseline=jb.pure(plain, **space))
    assert report.trials().validation.isna().any() and abs(report.findings.rows[0].details.comparison.delta_pct) < 0.1


def test_a_budget_that_is_ignored_is_refused_at_a_small_multiple_too():
    idle = jb.pure(lambda key, lr, budget: descent(key, lr, 1.0), name="idle", lr=LR)
    with pytest.raises(jb.JbenchError, match="idle trains alike"):
        jb.benchmark(idle, baseline=PLAIN, over={"budget": [0.6, 1]})


def test_a_verdict_on_unlike_scores_on_copies_or_on_unseen_tracks_is_doubted():
    def doubts(noise, **more):
        one = jb.pure(lambda key: 1 + noise * jax.random.uniform(key), name="one")
        two = jb.pure(lambda key: {"validation": one(key), "test": one(key) / 2}, name="two")
        return jb.benchmark(two, baseline=one, **more).findings

    said = " ".join(doubts(0.1, track=[jb.ScriptTrack("a"), jb.ScriptTrack("b")]).serious_warnings)
    assert "One arm gives one score" in said and "no parameter named track" in said
    assert "very same score" in doubts(0).voiding_warnings[0]


def test_a_plain_function_is_pointed_to_pure_and_a_pure_arm_away_from_fit():
    with pytest.raises(jb.JbenchError, match=r"jbench.pure\(descent"):
        jb.benchmark(QUICK, baseline=descent)
    with pytest.raises(jb.JbenchError, match="an arm that gives a Recipe"):
        jb.fit("tabular", PLAIN, {"lr": 0.1}, 0)
