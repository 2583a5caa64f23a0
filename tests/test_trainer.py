"""The public trainer, the model contract, and the seams that other files plug into."""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import LR, TINY

import jbench as jb
from jbench.errors import ModelWarning
from jbench.execution.evaluator import Evaluator, Results
from jbench.execution.resources import evaluator_for
from jbench.execution.sweeps import JaxEvaluator

RATE = {"lr": 0.03}


def linear(key, x):
    return {"w": jax.random.normal(key, (x.shape[1], 1)), "columns": jnp.arange(x.shape[1]), "squash": jnp.tanh}


LINEAR = jb.Model(linear, lambda v, x, key, train: v["squash"](x[:, v["columns"]]) @ v["w"])
# One batch an epoch, so that a plain loop needs no order of rows.
WHOLE = replace(TINY, model=LINEAR, batch_size=40)


@pytest.mark.parametrize(
    "track", [pytest.param(TINY, marks=pytest.mark.slow), replace(TINY, steps=43)], ids=["epochs", "steps"]
)
def test_a_run_cut_into_segments_equals_fit(track):
    run, whole = jb.trainer(track, jb.adam, RATE), jb.fit(track, jb.adam, RATE, 3)
    state = run.init(jax.random.key(3))
    for _ in range(8):  # The last ones lie past the end.
        state = run.advance(state, 7)
    assert state.step == run.steps
    chex.assert_trees_all_equal(run.finish(state), whole)
    counted = run.advance(run.advance(run.init(3), jnp.int32(4)), jnp.int32(1000))
    chex.assert_trees_all_close(run.finish(counted), whole, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("arm", [jb.adam, jb.adamw, jb.load_idea("optax:nadam").candidate])
def test_the_gradient_through_a_run_is_its_slope_though_a_weight_has_no_gradient(arm):
    dead = jb.Model(lambda key, x: (linear(key, x), jnp.ones(1)), lambda v, *rest: LINEAR.apply(v[0], *rest) + 0 * v[1])
    track = replace(WHOLE, model=dead)

    def score(lr):
        return jb.fit(track, arm, {"lr": lr}, 0).validation

    assert float(jax.grad(score)(0.03)) == pytest.approx(float(score(0.031) - score(0.029)) / 0.002, rel=0.02)


def test_adam_is_the_very_program_of_optaxs():
    plain = jb.arm(lr=LR)(lambda model, lr: jb.Recipe(model, optax.adam(lr)))
    evaluator = JaxEvaluator(WHOLE)
    assert evaluator.fingerprint(jb.adam) == evaluator.fingerprint(plain)


def test_fit_compiles_once_but_sees_a_global_that_the_builder_reads(caplog):
    config = {"factor": 1.0}
    arm = jb.arm(lr=LR)(lambda model, lr: jb.Recipe(model, optax.sgd(lr * config["factor"])))
    first = jb.fit(WHOLE, arm, RATE, 0).test
    with jax.log_compiles():
        halved = jb.fit(WHOLE, arm, {"lr": 0.015}, 0).test
    assert halved != first and "Compiling" not in caplog.text
    config["factor"] = 0.5
    np.testing.assert_allclose(jb.fit(WHOLE, arm, RATE, 0).test, halved, rtol=1e-6)


def test_seeds_can_be_vmapped_and_a_list_of_them_is_refused():
    scores = jax.vmap(lambda seed: jb.fit(WHOLE, jb.adam, RATE, seed).test)(jnp.arange(3))
    np.testing.assert_allclose(scores, jb.sweep(WHOLE, jb.adam, [RATE], range(3)).test[0], rtol=1e-4)
    with pytest.raises(jb.JbenchError, match="vmap"):
        jb.fit(WHOLE, jb.adam, RATE, jnp.arange(3))


def test_for_a_gpu_fit_has_the_stated_precision_and_none_of_the_cpus_rewrites():
    def data(key):
        return jb.Splits.cut(jax.random.normal(key, (1100, 3)), jnp.ones((1100, 1)), 1024, 38)

    track = replace(TINY, data=data, batch_size=1024, epochs=1)
    fit = jax.jit(lambda key: jb.fit(track, jb.adam, RATE, key).test).trace(jax.random.key(0))
    cpu, cuda = (fit.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    matmuls = [line for line in cuda.splitlines() if "dot_general" in line]
    assert matmuls and all("HIGHEST" in line for line in matmuls)
    assert cpu.count("optimization_barrier") > cuda.count("optimization_barrier") == 0


def test_a_plain_pytree_with_a_loss_and_a_penalty_that_see_the_step_trains_as_a_plain_loop_does():
    @jb.arm()
    def arm(model):
        return jb.Recipe(
            model,
            optax.sgd(0.05),
            penalty=lambda net, x, y, step: 0.01 * step * jnp.sum(net.params["w"] ** 2),
            augment=lambda key, x, y, step: (x, y + step),
            loss=lambda prediction, y, step: jb.losses.absolute_error(prediction, y) / (1 + step),
        )

    run = jb.trainer(WHOLE, arm, {})
    (x, y), _, (x_test, y_test) = run.data(0)
    w = run.init(0).params["w"]

    @jax.jit
    @jax.grad
    def slope(w, t):
        return jnp.abs(jnp.tanh(x) @ w - y - t).mean() / (1 + t) + 0.01 * t * jnp.sum(w**2)

    for t in range(run.steps):
        w -= 0.05 * slope(w, t)
    fit = run.fit(0)
    np.testing.assert_allclose(LINEAR.unpack(fit.variables)["w"], w, rtol=1e-4)
    np.testing.assert_allclose(fit.test, np.mean((np.tanh(x_test) @ w - y_test) ** 2), rtol=1e-4)


def test_state_is_carried_and_not_trained():
    def apply(variables, x, key, train):
        w, seen = variables
        return x @ w, seen + len(x) * train

    model = jb.Model(lambda key, x: (jnp.zeros((3, 1)), 0.0), apply, stateful=True)
    assert model.unpack(jb.fit(replace(TINY, model=model), jb.adam, RATE, 0).variables)[1] == 6 * 40


def test_an_equinox_module_trains():
    eqx = pytest.importorskip("equinox")
    model = jb.Model(lambda key, x: eqx.nn.MLP(3, 1, 8, 1, key=key), lambda mlp, x, key, train: jax.vmap(mlp)(x))
    curve = jb.sweep(replace(TINY, model=model), jb.adam, [RATE], [0]).train_curve[0, 0]
    assert curve[-1] < curve[0] / 3


@pytest.mark.parametrize("flag", ["inference", "deterministic"])
def test_dropout_behind_an_unknown_flag_draws_a_warning(flag):
    class Unknown(nn.Module):
        @nn.compact
        def __call__(self, x, inference=True):
            return nn.Dense(1)(nn.Dropout(0.5, deterministic=inference)(x))

    class Known(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic=True):
            return Unknown()(x, deterministic)

    track = replace(TINY, model=Unknown() if flag == "inference" else Known())
    warnings = JaxEvaluator(track).arm_facts(jb.adam, RATE).warnings
    assert ["Dropout" in each for each in warnings] == [True] * (flag == "inference")
    if warnings:
        with pytest.warns(ModelWarning, match="Dropout"):
            jax.eval_shape(jb.trainer(track, jb.adam, RATE).init, jax.random.key(0))


def test_a_new_kind_of_arm_needs_no_change_elsewhere():
    class Formula(jb.Script):
        pass

    class Formulas(Evaluator):
        def evaluate(self, arm, runs):
            scores = np.array([arm.build(seed, **setting) for setting, seed in runs])
            return Results.without_curves(scores, scores)

    evaluator_for.register(Formula, lambda arm, track, resources, progress=None: Formulas())
    plain = Formula(lambda seed, lr: 2 + np.sin(seed) / 9 + np.log10(lr / 0.01) ** 2, {"lr": LR})
    better = replace(plain, build=lambda seed, lr: 0.9 * plain(seed, lr))
    assert jb.benchmark(jb.Idea(jb.ScriptTrack("formula"), better, plain)).practical_verdict == "helps"
