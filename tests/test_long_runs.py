"""Budgets in steps, batches drawn by step, and runs that advance in segments."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import LR, TINY, data

import jbench as jb
from jbench.execution import traced_arms
from jbench.execution.store import ResultStore
from jbench.execution.sweeps import JaxEvaluator
from jbench.training import batches, loop
from jbench.training.batches import draw

RATE = {"lr": 0.02}
RUNS = [(RATE, 3), ({"lr": 0.05}, 4)]
IN_STEPS = replace(TINY, epochs=None, steps=100)


def drawn_for(track, key):
    return jax.device_get(jax.jit(partial(draw, track))(key))


def plain_adam(batch_at, steps, seed=3):
    """The test score, and the loss of each step."""
    key = jax.random.key(seed)
    drawn, optimizer = drawn_for(TINY, key), optax.adam(RATE["lr"])
    w = jax.jit(lambda: loop.Training(TINY, jb.Recipe(TINY.model, optax.identity()), key, drawn).start())()

    def loss(w, x, y):
        return jnp.mean((TINY.model.apply(w, x) - y) ** 2)

    @jax.jit
    def step(w, state, x, y):
        value, grads = jax.value_and_grad(loss)(w, x, y)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(w, updates), state, value

    state, losses = optimizer.init(w), []
    for t in range(steps):
        w, state, value = step(w, state, *batch_at(t))
        losses.append(float(value))
    return pytest.approx(float(loss(w, *drawn.splits.test)), rel=2e-3), np.array(losses)


@pytest.mark.slow
def test_a_budget_in_steps_agrees_with_a_plain_loop_and_has_curves():
    drawn = drawn_for(IN_STEPS, jax.random.key(3))
    (x, y), chosen = drawn.splits.train, [row[i : i + 16] for row in drawn.order for i in (0, 16, 32)]
    expected, losses = plain_adam(lambda t: (x[chosen[t]], y[chosen[t]]), 100)
    evaluator = JaxEvaluator(IN_STEPS)
    results, facts = evaluator.evaluate(jb.adam, RUNS), evaluator.task_facts()
    assert results.test[0] == expected and (facts.epochs, facts.curve_steps) == (None, list(range(5, 101, 5)))
    sizes = np.reshape([len(each) for each in chosen[:100]], (20, 5))
    np.testing.assert_allclose(results.train_curve[0], np.average(losses.reshape(20, 5), 1, sizes), rtol=2e-3)
    assert results.validation_curve[0, 0] > 5 * results.validation_curve[0, -1]
    fit = jb.fit(IN_STEPS, jb.adam, RATE, 3)
    assert fit.test == expected
    np.testing.assert_allclose(fit.validation_curve, results.validation_curve[0], rtol=2e-3)


def test_whole_epochs_stay_epochs_and_fractions_become_steps():
    facts = [JaxEvaluator(TINY).at_budget(multiple).task_facts() for multiple in (0.5, 0.25, 1e-9)]
    assert [(each.epochs, each.steps) for each in facts] == [(3, 9), (None, 4), (None, 1)]


class Killed(Exception):
    pass


@pytest.mark.slow
def test_a_run_that_is_cut_and_killed_scores_as_an_unbroken_one(monkeypatch):
    unbroken = JaxEvaluator(IN_STEPS).evaluate(jb.adam, RUNS)
    monkeypatch.setattr(traced_arms, "_LONG_STEPS", 1)
    monkeypatch.setattr(batches, "_LONGEST_ORDER", 1)
    save, saved = type(ResultStore().checkpoint("", "")).save, []

    def save_and_die(checkpoint, content):
        save(checkpoint, content)
        saved.append(content)
        if len(saved) == 41:
            raise Killed

    monkeypatch.setattr("jbench.execution.store.Checkpoint.save", save_and_die)
    monkeypatch.setattr("jbench.execution.dispatch._PROGRESS_SECONDS", 0)
    shown = []
    evaluator = JaxEvaluator(IN_STEPS, None, ResultStore(), lambda stage, done, total: shown.append(done), checkpoint=0)
    with pytest.raises(Killed):
        evaluator.evaluate(jb.adam, RUNS)
    assert 0 < max(shown) <= 2 * 0.41
    resumed = evaluator.evaluate(jb.adam, RUNS)
    assert len(saved) == 100 and not list(Path("cache/checkpoints").iterdir())
    for name in ("validation", "test", "train_curve", "validation_curve"):
        np.testing.assert_array_equal(getattr(resumed, name), getattr(unbroken, name))


def test_a_slow_start_does_not_pass_for_the_pace_of_a_run():
    """A run of 20 s, whose first step comes after 1 s."""
    evaluator, segments = JaxEvaluator(IN_STEPS), Mock()
    arm, foretold = evaluator.traced(jb.adam, RATE), []
    for step in range(100):
        segments.step, segments.seconds = step, 1 + 0.19 * step
        evaluator._dispatcher._in_progress(arm, {segments: 1})
        foretold.append(evaluator.seconds_a_run(jb.adam))
    assert foretold[50] and all(seconds == pytest.approx(20, rel=0.1) for seconds in foretold if seconds)


@pytest.mark.slow
def test_a_probe_along_the_run_sees_the_weights_of_a_shorter_run():
    @jb.probe(along=True)
    def size(run):
        return {"norm": jb.probes.norm(run.params), "count": run.opt_state[0].count}

    @jb.probe
    def loss(run):
        return {"test": run.test_loss(run.net)}

    evaluator = JaxEvaluator(TINY)
    at_ends, along = evaluator.probe(jb.adam, RUNS, [loss, size])
    steps = evaluator.probe_steps(size)
    assert len(steps) == 11 and along["count"].tolist() == [steps, steps]
    halfway = jb.fit(replace(TINY, epochs=3), jb.adam, RATE, 3)
    assert along["norm"][0, steps.index(9)] == pytest.approx(float(jb.probes.norm(halfway.params)), rel=1e-4)
    np.testing.assert_allclose(at_ends["test"][:, 1], evaluator.evaluate(jb.adam, RUNS).test, rtol=1e-5)


@pytest.mark.slow
def test_batches_drawn_by_step_from_a_mapped_file():
    table = np.random.default_rng(0).normal(size=(20_000, 4)).astype(np.float32)
    table.tofile("table.bin")
    mapped = np.memmap("table.bin", np.float32, "r", shape=table.shape)

    def splits(key):
        shift = jax.random.normal(key)

        def train(key, step):
            block = jax.lax.dynamic_slice_in_dim(jnp.asarray(mapped), 16 * step, 16)
            return block[:, :3], block[:, 3:] + shift

        return data(key)._replace(train=train)

    track = replace(IN_STEPS, data=splits, steps=30)
    shift = float(jax.random.normal(loop.Stream.DATA.of(jax.random.key(3))))
    expected, _ = plain_adam(lambda t: (table[16 * t : 16 * t + 16, :3], table[16 * t : 16 * t + 16, 3:] + shift), 30)
    evaluator = JaxEvaluator(track)
    assert evaluator.evaluate(jb.adam, RUNS).test[0] == expected and evaluator.task_facts().n_train is None
    (held,) = evaluator.source.data.shared(evaluator._dispatcher.chunking(evaluator.traced(jb.adam, RATE))).values()
    assert held.unsafe_buffer_pointer() == mapped.ctypes.data
    assert np.isfinite(evaluator.constant(jb.adam, RUNS)).all()
    with pytest.raises(jb.JbenchError, match="no epochs"):
        JaxEvaluator(replace(TINY, data=splits))
    with pytest.raises(jb.JbenchError, match="batch_size is 8"):
        JaxEvaluator(replace(track, batch_size=8))


@pytest.mark.slow
def test_augmentation_gets_a_new_key_each_step_and_the_recipes_follows_the_tracks():
    def noisy(key, x, y):
        return x + jax.random.normal(key, x.shape), y

    @jb.arm(lr=LR)
    def doubled(model, optimizer):
        return jb.Recipe(model, optimizer, augment=lambda key, x, y: (2 * x, y))

    key = jax.random.key(3)
    drawn = drawn_for(TINY, key)
    (x, y), chosen = drawn.splits.train, [row[i : i + 16] for row in drawn.order for i in (0, 16, 32)]

    def batch_at(t):
        step_key = jax.random.fold_in(loop.Stream.TRACK_AUGMENT.of(key), t)
        return 2 * noisy(step_key, x[chosen[t]], None)[0], y[chosen[t]]

    assert JaxEvaluator(replace(TINY, augment=noisy)).evaluate(doubled, RUNS).test[0] == plain_adam(batch_at, 18)[0]
