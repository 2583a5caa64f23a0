import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learners import BASELINE, ONE, learner
from support import LR, TINY, assert_fits_the_schema, capped, data, scores

import jbench as jb
from jbench.experiment.entries import arms_of
from jbench.reporting.verification import verify
from jbench.training.loop import Stream


def run(candidate, *arguments, track=TINY, baseline=None, probes=(), off=None, **options):
    """Every report made here must also be strict JSON, fit the schema, and pass its own audit."""
    report = jb.benchmark(jb.Idea(track, candidate, baseline, probes, off), *arguments, **options)
    saved = jb.Report(json.loads(report.to_json()))
    assert_fits_the_schema(saved)
    assert not verify(saved).failures
    return report


CRIPPLED = capped.over(ceiling=[0.01])


def test_an_arm_against_itself_is_exactly_equal():
    report = run(
        capped, baseline=jb.Arm(lambda model, lr, ceiling: capped(model, lr, ceiling), capped.space), cache=False
    )
    assert report.comparison["per_seed_diffs"] == [0] * 16 and report.comparison["p_value"] == 1
    assert (report.practical_verdict, report.system_verdict, report.mechanism_ok) == ("inconclusive", "failed", None)
    assert report.bench_report["same_initial_weights"]


def test_a_crippled_idea_harms_and_adam_beats_a_crippled_baseline():
    assert run(CRIPPLED).practical_verdict == "harms"
    report = run(jb.adam, baseline=CRIPPLED)
    assert report.worked and report.system_verdict == "worked" and report.confidence > 9


def test_test_targets_choose_nothing():
    def noisy(key):
        splits = data(key)
        return splits._replace(test=(splits.test[0], jax.random.normal(key, (40, 1))))

    arm = capped.over(ceiling=[0.02, 0.05, 1.0])
    clean, scrambled = (run(arm, track=track).bench_report for track in (TINY, replace(TINY, data=noisy)))
    for role in ("baseline", "idea"):
        assert clean[role]["per_seed_cfg"] == scrambled[role]["per_seed_cfg"]
    assert (
        clean["invalid"] is None and "constant" in scrambled["invalid"] and scrambled["comparison"]["verdict"] is None
    )
    assert clean["tuned_by_one_arm"] == {"baseline": [], "idea": ["ceiling"]}


@jb.arm(lr=LR, risk=[0.3])
def fragile(model, lr, risk, key):
    return jb.Recipe(model, optax.adam(jnp.where(jax.random.uniform(key) < risk, jnp.nan, lr)))


@jb.probe("The net fits", error=jb.below(0.4))
def fits(run):
    return {"error": jnp.mean((run.net(run.x) - run.y) ** 2), "objective": run.objective(run.params)}


@jb.probe("It is linear in the input's tangent", ratio=jb.near(2, 1e-5))
def linear(run):
    slopes = [jax.jvp(run.net, (run.x,), (scale * run.x,))[1] for scale in (1, 2)]
    return {"ratio": jb.probes.norm(slopes[1]) / jb.probes.norm(slopes[0])}


def test_diverged_seeds_are_charged_and_probes_judge_the_rest():
    report = run(fragile, probes=[fits, linear], off={"risk": 0})
    bench = report.bench_report
    lost, (trained, exact) = bench["idea"]["diverged_seeds"], bench["mechanism_signature"]["probes"]
    assert 0 < len(lost) < 16 and any("diverged" in warning for warning in report.warnings)
    assert all(bench["idea"]["per_seed"][i] >= bench["constant"]["per_seed"][i] for i in lost)
    assert (report.mechanism_ok, trained["holds_untrained"], exact["holds_untrained"]) == (1, False, True)
    kept = np.delete(np.array([trained["values"]["error"]["trained"], bench["idea"]["per_seed"]], float), lost, 1)
    np.testing.assert_allclose(*kept, rtol=1e-4)  # The probe saw the very model that was scored.
    assert abs(bench["off"]["scaffolding"]["delta_pct"]) < 0.1 < bench["off"]["effect"]["delta_pct"]


@pytest.mark.slow
def test_an_idea_that_always_diverges_harms_and_confirms_nothing():
    report = run(fragile.over(risk=[1.0]), probes=[fits, linear])
    assert (report.practical_verdict, report.mechanism_ok) == ("harms", 0)
    assert any("every pilot run diverged" in warning for warning in report.warnings)


@pytest.mark.slow
def test_auto_stops_when_clear_and_its_interval_follows_its_threshold():
    def against_baseline(arm, **options):
        return run(arm, "auto", track=ONE, baseline=BASELINE, cache=False, **options)

    clear, unclear = against_baseline(learner("slow", saving=0.5)), against_baseline(learner("same"))
    assert (clear.comparison["n_pairs"], clear.comparison["alpha"], clear.practical_verdict) == (8, 0.008, "harms")
    assert [look["seeds"] for look in unclear.bench_report["looks"]] == [8, 16, 32, 64]
    assert unclear.comparison["ci_low"] == jb.compare(*scores(unclear), alpha=0.025).ci_low
    early = against_baseline(learner("same"), margin=90).comparison
    assert early["n_pairs"] < 64 and early["margin"]["status"] == "ruled out"


def test_classic_chooses_on_test_scores_and_says_so():
    report = run(capped, protocol="classic")
    baseline = report.bench_report["baseline"]
    assert [each["cfg"]["lr"] for each in baseline["sweep"]] == [1e-3, 3e-3, 1e-2] and baseline["full"]["n"] == 8
    assert min(each["mean"] for each in baseline["sweep"]) == pytest.approx(np.mean(baseline["full"]["per_seed"][:4]))
    assert "biased" in report.warnings[0]


@pytest.mark.slow
def test_unequal_cost_is_a_warning_and_the_weights_are_at_hand():
    wide = jb.models.MLP(hidden=(32,))
    report = run(jb.arm(lr=LR)(lambda model, lr: jb.Recipe(wide, optax.adam(lr))), 6)
    assert sum("times the baseline's" in warning for warning in report.warnings) == 2
    assert not report.bench_report["same_initial_weights"]
    x, y = data(Stream.DATA.of(jax.random.key(2))).test
    third = jax.tree.map(lambda a: a[2], report.weights())
    assert np.mean((wide.apply(third, x) - y) ** 2) == pytest.approx(report.to_frame()["idea"][2], rel=1e-4)
    assert report.verdict in repr(report)


def test_too_few_seeds_give_no_verdict():
    with pytest.raises(jb.InvalidExperiment, match="at least 6"):
        run(capped, 5)


@pytest.mark.slow
def test_probes_along_the_run_and_without_a_prediction_reach_the_report_and_the_page():
    @jb.probe(along=True)
    def size(run):
        return {"weight_norm": jb.probes.norm(run.params)}

    report = run(capped, 6, probes=[size], steps=40, out="run")
    (probe,) = report.bench_report["mechanism_signature"]["probes"]
    along, curve = probe["values"]["weight_norm"]["along"], report.bench_report["idea"]["validation_curve"]
    assert (report.mechanism_ok, probe["confirmed"]) == (None, None)
    assert (along["step"][0], along["step"][-1]) == (0, 40) and len(along["median"]) > 2
    assert along["median"][-1] in probe["values"]["weight_norm"]["trained"]
    assert len(curve["step"]) >= 10 and curve["median"][-1] < curve["median"][0]
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert all(mark in page for mark in ('id="probes"', 'id="validation"', "no prediction"))


@pytest.mark.slow
def test_strong_searches_one_baseline_for_all_ideas_and_says_so():
    same = jb.arm(lr=jb.log_range(1e-4, 1e-1))(lambda model, optimizer: jb.Recipe(model, optimizer))
    report = run(same, 6, strong=True, epochs=3)
    baseline = report.bench_report["baseline"]
    assert baseline["tuned"] == ["lr"] and "weight_decay" in baseline["space"]
    assert report.bench_report["protocol"] == "lean" and "was searched in" in " ".join(repr(report).split())
    assert report.practical_verdict == "inconclusive" and report.bench_report["idea"]["inherits"] == ["optimizer"]


@pytest.mark.parametrize(
    "name", ["koopman", "contraction", "tangent", "tangent:equivariant", "gated_lift", "rotational"]
)
def test_another_baseline_leaves_a_reconstructed_ideas_own_optimizer_alone(name):
    idea = replace(jb.load_idea(name), baseline=capped)
    assert arms_of(idea, jb.adam)["idea"].baseline is jb.adam
    assert arms_of(replace(idea, inherits_from_track=False), jb.adam)["idea"].baseline.build is capped.build
