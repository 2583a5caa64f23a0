"""The functional core, against scipy, closed forms and its own promises."""

import subprocess
import sys
from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jbench as jb
from jbench import core
from jbench.core.search import Search

LR = core.log_range(1e-4, 1e-1)
KEYS = jax.random.split(jax.random.key(0), 8)


def noise(key, *values):
    """Each run's own, as in chaotic training."""
    return jax.random.normal(jax.random.fold_in(key, jax.lax.bitcast_convert_type(sum(values), jnp.uint32)))


def bowl(best=3e-3, gain=0.0, scatter=0.01):
    def train(key, lr):
        loss = 1 + jnp.log10(lr / best) ** 2 - gain + scatter * noise(key, lr)
        return {"validation": loss, "test": loss + 0.5, "weights": lr * jnp.ones(3)}

    return train


@pytest.mark.parametrize("n", [6, 11, 24])
def test_compare_agrees_with_scipy_and_with_the_engine(n):
    baseline, idea = np.random.default_rng(n).normal([[5.0], [4.4]], 1, (2, n)).astype(np.float32)
    found, engine = jax.jit(core.compare)(baseline, idea), jb.compare(baseline, idea)
    theirs = stats.permutation_test((np.float64(idea) - baseline,), np.mean, permutation_type="samples", rng=0)
    assert float(found.p_value) == pytest.approx(theirs.pvalue, abs=1e-6 if n < 20 else 0.01)
    expected = [engine.delta_mean, engine.ci_low, engine.ci_high, engine.p_value]
    np.testing.assert_allclose([found.difference, found.low, found.high, found.p_value], expected, atol=1e-4)


def test_compare_of_equal_few_or_diverged_scores():
    scores = jnp.arange(5.0)
    same, broken = map(jax.jit(core.compare), (scores, scores), (scores, scores.at[0].set(jnp.inf)))
    assert (same.p_value, same.low, same.high) == (1, -np.inf, np.inf) and np.isnan(list(broken.values())).all()


def test_tune_finds_an_optimum_in_the_range_and_follows_and_flags_one_outside():
    tuned = jax.jit(jax.vmap(lambda best: core.tune(bowl(best, scatter=0), {"lr": LR}, KEYS[0])))
    bests = jnp.array([3e-4, 2e-2, 1.0, 1e-5])
    found = tuned(bests)
    assert np.abs(np.log10(found.setting["lr"] / bests)).max() <= 0.076
    assert found.at_edge.tolist() == [False, False, True, True]
    np.testing.assert_allclose(found.outputs["weights"][:, 0], found.setting["lr"], rtol=1e-5)
    np.testing.assert_allclose(found.test, found.validation + 0.5)


def test_several_ranges_and_a_list_are_found_with_one_trace_and_higher_as_better():
    traces = []

    def train(key, lr, decay, b):
        traces.append(1)
        x, y = jnp.log10(lr / 1e-3), jnp.log10(decay / 0.1)
        return {"validation": -(4 * (x + y - b) ** 2 + y**2 + (b - 0.5) ** 2 * 9), "test": 0.0}

    space = {"decay": core.log_range(1e-3, 1, widen=False), "b": [0.0, 0.5, 1.0], "lr": LR}
    found = jax.jit(jax.vmap(lambda key: core.tune(train, space, key, lower_is_better=False)))(KEYS)
    assert len(traces) == 1 and (found.setting["b"] == 0.5).all() and found.validation.min() > -0.15


def test_no_trial_leaves_a_bounded_range_and_any_two_spaces_end_with_as_many_trials():
    rng = np.random.default_rng(0)
    for _ in range(20):
        low, decades = 10 ** rng.uniform(-6, 0), rng.uniform(0.1, 5)
        bounded = core.log_range(low, low * 10**decades, widen=False)
        search = Search({"a": bounded, "lr": LR, "own": int(rng.integers(1, 4)), "both": 2}, ["both"])
        assert len(search.rounds[-1].points) == len(Search({"lr": LR, "both": 2}, ["both"]).rounds[-1].points)
        for each in search.rounds:
            tried = search.trials(each, search.start + [0, rng.uniform(-0.5, 0.5) * decades, 0, 0], rng.random(4))
            assert bounded.low * 0.999 <= 10 ** tried[:, 1].min() and 10 ** tried[:, 1].max() <= bounded.high * 1.001


def test_a_diverged_seed_gets_the_worst_score_and_is_counted():
    def plain(key):
        return jax.random.uniform(key)

    def fragile(key):
        return jnp.where(plain(key) > 0.7, jnp.nan, plain(key) - 0.1)

    result, scores = jax.jit(lambda keys: core.experiment(plain, fragile, {}, keys))(KEYS), jax.vmap(plain)(KEYS)
    assert result.diverged == np.sum(scores > 0.7) > 0
    np.testing.assert_allclose(
        result.difference, np.mean(np.where(scores > 0.7, scores.max(), scores - 0.1) - scores), 1e-4
    )


@cache
def many_keys():
    return jax.random.split(jax.random.key(1), (400, 8))


def helps(baseline, idea, space, **more):
    result = jax.jit(jax.vmap(lambda keys: core.experiment(baseline, idea, space, keys, **more)))(many_keys())
    return np.mean((result.p_value < 0.05) & (result.difference < 0))


def test_with_one_score_a_noisier_arm_gains_nothing_and_with_two_it_does():
    def one(scatter):
        return lambda key, lr: bowl(scatter=scatter)(key, lr)["validation"]

    assert helps(one(1.0), one(3.0), {"lr": LR}) < 0.04 < 0.5 < helps(bowl(scatter=1), bowl(scatter=3), {"lr": LR})


def test_a_list_of_one_arm_alone_wins_nothing_by_luck():
    def train(key, stream=0.0):
        return {"validation": noise(key, stream), "test": noise(key, stream) + 1}

    assert helps(train, train, {}, idea_space={"stream": [1.0, 2.0, 3.0, 4.0]}) < 0.05


@pytest.mark.parametrize(
    ("result", "message"),
    [(jnp.ones(3), r"shape \(3,\)"), ({"loss": 1.0}, "loss"), ((1.0, 2.0), "tuple"), (None, "NoneType")],
)
def test_a_result_of_the_wrong_form_is_named(result, message):
    with pytest.raises(jb.JbenchError, match=message):
        core.tune(lambda key: result, {}, KEYS[0])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_experiment_lowers_for_accelerators_without_float64(platform):
    traced = jax.jit(lambda keys: core.experiment(bowl(), bowl(), {"lr": LR}, keys)).trace(many_keys()[:3].ravel())
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and "f64" not in text and "callback" not in text


def test_results_are_pytrees():
    result = jax.eval_shape(lambda keys: core.experiment(bowl(), bowl(), {"lr": LR}, keys), KEYS)
    chex.assert_shape([result.idea.test, result.idea.outputs["weights"], result.p_value], [(8,), (8, 3), ()])


@pytest.mark.slow
def test_the_core_needs_only_jax_and_chex_and_takes_sharded_keys():
    script = """
import sys
sys.modules.update(dict.fromkeys("flax optax typer msgspec pandas psutil platformdirs matplotlib".split()))
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
import jbench as jb
from jbench import core
assert jb.log_range is core.log_range and jb.probes.norm([3.0, 4.0]) == 5
def plain(key, lr):
    return jnp.log10(lr / 0.01) ** 2 + jax.random.normal(key)
run = jax.jit(lambda keys: core.experiment(plain, plain, {"lr": core.log_range(1e-4, 1e-1)}, keys))
keys = jax.random.split(jax.random.key(0), 8)
expected = run(keys)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    found = run(jax.device_put(keys, jax.NamedSharding(jax.make_mesh((4,), ("seeds",), (kind,)), jax.P("seeds"))))
    assert not found.idea.test.sharding.is_fully_replicated
    np.testing.assert_allclose([found.p_value, found.low], [expected.p_value, expected.low], atol=1e-5)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
