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
from jbench.core.tuning import Tuner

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


def test_seeds_on_which_every_trial_diverges_favour_no_range():
    def plain(key, lr):
        fails = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.25)
        return jnp.where(fails, jnp.nan, bowl()(key, lr)["validation"])

    keys = jax.random.split(jax.random.key(0), 64)
    result = core.experiment(plain, lambda key, lr: plain(key, 10 * lr), {"lr": LR}, keys)
    failed = np.isnan(result.baseline.validation)
    assert failed.any() and np.isnan(result.baseline.test[failed]).all() and abs(result.difference) < 0.01


def test_a_lone_lucky_rate_is_not_followed_and_a_narrow_optimum_is():
    search, rng = Search({"lr": LR, "both": 2}, ["both"]), np.random.default_rng(0)
    for _ in range(20):
        positions = search.trials(search.rounds[1], np.zeros(2), rng.random(2))
        rates, choices = positions.T
        slope = (rates - rng.uniform(-3, 3)) ** 2 + choices
        lucky = np.where(rates == rates.max(), -1, rates**2) + choices
        narrow = np.where(abs(rates) <= 0.2, 0, 5 + rng.random(14)) + choices
        found = search.best(search.rounds[1], np.stack([positions] * 3), np.stack([slope, lucky, narrow]))
        assert found.tolist() == [slope.argmin(), (rates**2 + choices).argmin(), narrow.argmin()]
        assert search.best(search.rounds[2], positions, lucky) == lucky.argmin()


@pytest.mark.parametrize(("last", "is_one"), [(-1, True), (-2, False)])
def test_one_thing_that_is_computed_twice_is_one_score(last, is_one):
    def train(key, lr):
        returns = lr + jax.random.normal(key, (5, 3))
        return {"validation": returns[-1].mean() / 2, "test": returns[last].mean() / 2}

    assert Tuner(train, {"lr": LR}, [], True).has_one_score(KEYS[0]) == is_one


def test_one_evaluation_of_other_data_is_two_scores():
    def train(key, lr):
        weights = lr * jax.random.normal(key, (3,))
        validation, test = (jax.jit(lambda w, data=data: w @ data)(weights) for data in np.eye(3)[:2])
        return {"validation": validation, "test": test}

    assert not Tuner(train, {"lr": LR}, [], True).has_one_score(KEYS[0])


def test_compare_takes_narrow_floats_and_large_integers_at_their_values():
    narrow = core.compare(jnp.full(8, 1.0, jnp.bfloat16), jnp.full(8, 0.99, jnp.bfloat16))
    large = core.compare(np.full(8, 3 * 10**9), np.full(8, 2 * 10**9))
    assert narrow.p_value == 2 / 2**8 and large.difference == pytest.approx(-1e9)


def test_a_setting_widens_no_bfloat16_model():
    def train(key, lr, decay, steps):
        weights = jax.random.normal(key, (), jnp.bfloat16)
        return jax.lax.fori_loop(0, steps, lambda _, w: decay * w - lr * w, weights) ** 2

    found = core.tune(train, {"lr": LR, "decay": [0.5, 1.0], "steps": [1, 3]}, KEYS[0])
    assert (found.setting["decay"], found.setting["steps"]) == (0.5, 3)


def test_other_mistakes_are_named():
    with pytest.raises(jb.JbenchError, match=r"log_range\(0.001, 0.1\) or \[0.001, 0.1\]"):
        core.tune(bowl(), {"lr": (1e-3, 0.1)}, KEYS[0])
    with pytest.raises(jb.JbenchError, match=r"\['model'\]\[0\] is a str"):
        core.tune(lambda key: {"score": 1.0, "model": ["relu"]}, {}, KEYS[0])
    with pytest.raises(jb.JbenchError, match="one JAX key for each seed"):
        core.experiment(bowl(), bowl(), {"lr": LR}, 8)
    with pytest.warns(UserWarning, match="No score depends on the key"):
        jax.eval_shape(lambda keys: core.experiment(lambda key: 1.0, lambda key: 2.0, {}, keys), KEYS)


def test_a_function_may_close_over_a_traced_value():
    def difference(gain):
        return core.experiment(bowl(), bowl(gain=gain), {"lr": LR}, KEYS).difference

    np.testing.assert_allclose(jax.jit(jax.vmap(difference))(jnp.array([0.0, 0.5])), [0, -0.5], atol=0.02)


def test_a_narrow_range_is_searched_at_its_own_scale():
    def train(key, lr, momentum):
        return bowl()(key, lr)["validation"] + 100 * (momentum - 0.9) ** 2

    space = {"lr": LR, "momentum": core.log_range(0.8, 0.99)}
    found = jax.jit(jax.vmap(lambda key: core.tune(train, space, key)))(KEYS)
    assert np.abs(found.setting["momentum"] - 0.9).max() < 0.025 and not found.at_edge.any()
