"""Weighted losses, scoring in blocks, and the constant predictor, against NumPy."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats
from support import TINY

import jbench as jb
from jbench.execution.sweeps import JaxEvaluator
from jbench.training import loop, measuring, scoring
from jbench.training.batches import draw
from jbench.training.constant import constant_score
from jbench.xla.jaxprs import largest_array
from jbench.xla.tracing import trace

KEY = jax.random.key(0)


def test_soft_labels_agree_with_optax():
    logits, labels = np.random.default_rng(0).normal(size=(5, 3)), np.random.default_rng(1).dirichlet([1, 1, 1], 5)
    np.testing.assert_allclose(
        jb.losses.cross_entropy(logits, labels), optax.softmax_cross_entropy(logits, labels), rtol=1e-5
    )


@pytest.mark.slow
def test_padded_sequences_train_and_score_as_their_real_tokens_do():
    rng = np.random.default_rng(0)
    x, real = rng.normal(size=(10, 6, 2)).astype(np.float32), np.arange(6) < rng.integers(0, 7, (10, 1))
    y = np.where(real, rng.integers(0, 3, (10, 6)), -100)
    loss = jb.losses.weighted(jb.losses.cross_entropy)
    padded = jb.Track("padded", lambda key: jb.Splits(*[(x, (y, real))] * 3), nn.Dense(3), loss, 1, 4)
    sgd = jb.arm(lr=[0.5])(lambda model, lr: jb.Recipe(model, optax.sgd(lr)))
    still, moved = (
        jax.tree.map(np.asarray, jb.fit(t, sgd, {"lr": lr}, KEY))
        for t, lr in ((padded, 0.0), (replace(padded, batch_size=10), 0.5))
    )
    logits = x[real] @ still.params["kernel"]
    expected = -special.log_softmax(logits, 1)[np.arange(len(logits)), y[real]].mean()
    assert [still.test, still.train_curve[0]] == pytest.approx([expected, expected], rel=1e-5)
    gradient = (special.softmax(logits, 1) - np.eye(3)[y[real]]).mean(0)
    np.testing.assert_allclose(moved.params["bias"], -0.5 * gradient, rtol=1e-4)


@pytest.mark.slow
def test_blocks_give_the_score_the_objective_and_the_curvature_of_the_whole(monkeypatch):
    track = replace(TINY, batch_size=7, model=jb.models.MLP(hidden=(8,), activation=jnp.tanh))
    recipe = jb.Recipe(track.model, optax.identity(), lambda net, x, y: net(x)[:, 0] ** 2)

    @jb.probe
    def look(run):
        slope, curvature = jax.jvp(jax.grad(run.objective), (run.params,), (run.params,))
        norms = {"slope": jb.probes.norm(slope), "curvature": jb.probes.norm(curvature)}
        return {"test": run.test_loss(run.net), "objective": run.objective(run.params), **norms}

    def measured(key):
        drawn = draw(track, key)
        return measuring.measure_at(
            [look], track, recipe, {}, key, drawn, loop.Training(track, recipe, key, drawn).start(), (), 0
        )[0]

    whole = jax.jit(lambda key: measured(key))(KEY)
    for module in (scoring, measuring):
        monkeypatch.setattr(module, "_TOO_LARGE", 1)
        monkeypatch.setattr(module, "_GOOD_SIZE", 1)
    monkeypatch.setattr(scoring, "block_rows", lambda n, most: most)
    assert jax.tree.map(float, jax.jit(measured)(KEY)) == pytest.approx(jax.tree.map(float, whole), rel=1e-4)


def test_a_sharpness_probe_keeps_no_activations_of_the_whole_training_set():
    examples, length, width = 12_000, 100, 32
    track = jb.load_track("sequence", n_train=examples, length=length, width=width)
    recipe = jb.Recipe(track.model, optax.identity())
    probe = jb.probe(lambda run: {"sharpness": jb.probes.sharpness(run.objective, run.params, run.key)})

    def measured(key):
        drawn = draw(track, key)
        return measuring.measure_at(
            [probe], track, recipe, {}, key, drawn, loop.Training(track, recipe, key, drawn).start(), (), 0
        )

    assert largest_array(trace(measured, KEY).jaxpr) < examples * length * width / 4


def tokens(vocabulary, context, n, draw):
    class Bigram(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(vocabulary)(nn.Embed(vocabulary, 4)(x))

    def data(key):
        y = draw(key, (3 * n, context))
        return jb.Splits.cut(y, y, n, n)

    return jb.Track("tokens", data, Bigram(), jb.losses.cross_entropy, 1, 2)


@pytest.mark.parametrize("n", [64, 4096])
def test_the_constant_on_random_tokens_scores_their_entropy(n):
    p = 1 / np.arange(1, 65)
    track = tokens(64, 16, n, lambda key, shape: jnp.asarray(np.random.default_rng(0).choice(64, shape, p=p / p.sum())))
    like = jax.ShapeDtypeStruct((2, 16, 64), np.float32)
    score = jax.jit(lambda: constant_score(track, track.data(KEY), KEY, like))()
    assert score == pytest.approx(stats.entropy(p), rel=0.04)


def test_a_real_vocabulary_makes_no_array_much_larger_than_a_batch():
    evaluator = JaxEvaluator(tokens(50_000, 256, 1000, lambda key, shape: jax.random.randint(key, shape, 0, 50_000)))
    traced = evaluator.traced(jb.adam, {"lr": 0.1})
    for program in (traced.whole, traced.constant()):
        assert largest_array(program.jaxpr) <= 2 * 256 * 50_000


def test_data_that_a_jitted_function_closes_over_is_not_compiled_in():
    table = np.arange(100_000, dtype=np.float32)
    traced = trace(jax.jit(lambda i: jax.jit(lambda i: jnp.asarray(table)[i])(i)), 3)
    assert [each.shape for each in traced.constants] == [table.shape] and traced(3) == 3
