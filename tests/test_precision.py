"""Mixed precision for any model, and the transformer's options for large sizes."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import LINE, LR, TINY, cli, cli_json, quick_idea, script_idea

import jbench as jb
from jbench import models
from jbench.execution.resources import Resources, evaluator_for
from jbench.execution.sweeps import JaxEvaluator
from jbench.plugins.loading import plug_in
from jbench.training.network import initialise
from jbench.xla import attention
from jbench.xla.autocast import in_bfloat16
from jbench.xla.draws import drawing_together
from jbench.xla.jaxprs import equations, flops
from jbench.xla.tracing import trace

BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
X, W = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)
KEY = jax.random.key(0, impl="rbg")  # It compiles far faster than the default.
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 6))
TEXT = [f"Document {i} says the same thing again. " * 20 for i in range(20)]


def types(jaxpr, *primitives):
    """The types of all floats that these primitives are given."""
    found = (var.aval.dtype for eqn in equations(jaxpr.eqns) if eqn.primitive.name in primitives for var in eqn.invars)
    return {each for each in found if each in (BF16, F32)}


def mixed(function):
    return lambda *arguments: in_bfloat16(lambda: function(*arguments))


def traced(track, arm=jb.adam, precision="bfloat16"):
    return JaxEvaluator(replace(track, precision=precision)).traced(arm, arm.middle())


def text_track(**options):
    return jb.text_track(TEXT, width=8, context=8, batch=2, steps=2, test_tokens=32, **options)


def test_a_layer_is_what_one_writes_by_hand():
    def by_hand(w):
        hidden = (jnp.asarray(X, BF16) @ w.astype(BF16)).astype(F32) + w[0]
        return (jnp.tanh(hidden.astype(BF16)) @ w.astype(BF16)).astype(F32)

    ours = mixed(lambda w: jnp.tanh(X @ w + w[0]) @ w)
    assert ours(W).dtype == F32 and np.array_equal(ours(jnp.asarray(W)), by_hand(jnp.asarray(W)))
    gradient, expected = (jax.grad(lambda w, f=f: f(w).sum())(jnp.asarray(W)) for f in (ours, by_hand))
    assert gradient.dtype == F32 and np.array_equal(gradient, expected)


BODIES = {
    "scan": lambda w: lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), X[0], X[:2])[0],
    "cond": lambda w: lax.cond(w[0, 0] > 0, lambda: X @ w, lambda: w @ X),
    "remat": jax.checkpoint(lambda w: jax.jit(lambda w: X @ w)(w)),
    "convolution": lambda w: lax.conv(X[None], w[:, :, None], (1,), "SAME"),
}


@pytest.mark.parametrize("name", BODIES)
def test_matmuls_are_found_wherever_they_are_and_in_the_gradient_too(name):
    exact, ours = (jax.value_and_grad(lambda w, f=f: f(w).sum()) for f in (BODIES[name], mixed(BODIES[name])))
    assert types(trace(ours, W).jaxpr, "dot_general", "conv_general_dilated") == {BF16}
    gradient, expected = jax.jit(ours)(W / 4)[1], jax.jit(exact)(W / 4)[1]
    assert 0 < np.linalg.norm(gradient - expected) < 0.03 * np.linalg.norm(expected)


def test_statistics_stay_in_float32_and_activations_do_not():
    def block(w):
        normed = nn.LayerNorm(use_bias=False, use_scale=False).apply({}, X @ w + 100)
        return nn.gelu(nn.softmax(normed @ w) @ w) @ w, normed

    jaxpr = trace(mixed(block), W).jaxpr
    assert types(jaxpr, "reduce_sum", "exp", "rsqrt", "square") == {F32} and types(jaxpr, "tanh") == {BF16}
    np.testing.assert_allclose(jax.jit(mixed(block))(W)[1].std(-1), 1, atol=0.01)


def test_a_custom_derivative_and_a_matmul_that_asks_for_float32_are_kept():
    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvp(lambda x, tangent: (jnp.round(x[0]), tangent[0]))
    gradient = jax.jit(jax.grad(lambda w: mixed(lambda w: straight_through(X @ w))(w).sum()))(W)
    np.testing.assert_allclose(gradient, X.T @ np.ones_like(X), atol=0.05)
    for exact in (lambda w: jnp.matmul(X, w, precision="highest"), lambda w: (X * 1j) @ w):
        assert BF16 not in types(trace(mixed(exact), W).jaxpr, "dot_general", "convert_element_type")


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dense(1, dtype=BF16)(nn.Dropout(0.1, deterministic=not train)(x))


PLAIN = jb.Model(lambda key, x: jnp.zeros((3, 1)), lambda w, x, key, train: x @ w)


@pytest.mark.parametrize("model", [Normed(), PLAIN])
def test_any_model_trains_in_bfloat16_with_its_state_and_its_probes_in_float32(model):
    arm = traced(replace(LINE, model=model))
    assert types(arm.whole.jaxpr, "dot_general") == {BF16}
    assert BF16 not in {leaf.dtype for leaf in jax.tree.leaves(arm.whole.outputs)}
    if model is PLAIN:
        probe = jb.probe("output")(lambda run: {"output": run.net(run.x).sum() + run.objective(run.params)})
        assert types(arm.measuring([probe]).jaxpr, "dot_general") == {F32}


def test_fit_and_sweep_take_the_same_steps_in_bfloat16():
    exact, rounded = (float(jb.fit(LINE, jb.adam, {"lr": 0.1}, 0, precision=each).test) for each in (None, "bfloat16"))
    assert exact != rounded == pytest.approx(exact, rel=0.03)
    swept = jb.sweep(LINE, jb.adam, [{"lr": 0.1}], [0], chunk=1, precision="bfloat16")
    assert swept.test[0, 0] == pytest.approx(rounded, rel=1e-5)


def test_each_precision_has_its_own_results_and_the_same_data():
    arms = [traced(TINY, precision=each) for each in (None, "float32", "tensorfloat32", "bfloat16")]
    assert [[each.whole.digest for each in arms].index(arm.whole.digest) for arm in arms] == [0, 0, 2, 3]
    assert len({(arm.source.digest, arm.start.digest) for arm in arms}) == 1


@pytest.mark.slow
def test_the_report_records_the_precision_and_a_rerun_takes_it(blank_figures):
    report = cli_json("run", quick_idea(), "--precision", "bfloat16", "--protocol", "classic", "--out", "out")
    assert report["bench_report"]["reproduce"]["precision"] == "bfloat16"
    assert "--precision bfloat16" in report["how_to_run"]
    assert "differ" not in cli("verify", "out", "--rerun").output


def test_a_precision_that_cannot_be_had_is_refused():
    assert "bfloat16" in cli("run", quick_idea(), "--precision", "bf16", code=2).output
    for precision, advice in (("bfloat16", "dtype=jnp.bfloat16"), ("tensorfloat32", "script's code")):
        assert advice in " ".join(cli("run", script_idea("a"), "--precision", precision, code=2).output.split())


def test_a_pure_arm_takes_tensorfloat32():
    arm = jb.pure(lambda key: (jax.random.normal(key, (16,)) @ W).sum())
    for asked, expected in ((None, lax.Precision.HIGHEST), ("tensorfloat32", lax.Precision.HIGH)):
        evaluator = evaluator_for(arm, jb.ScriptTrack("pure", precision=asked), Resources())
        products = [eqn for eqn in evaluator.traced(arm, {}).run.jaxpr.eqns if eqn.primitive.name == "dot_general"]
        assert [eqn.params["precision"][0] for eqn in products] == [expected]
        assert evaluator.task_facts().precision == (asked or "float32")


def test_a_leak_below_the_spacing_of_bfloat16_is_still_caught():
    def net(leak):
        def apply(w, x, key, train):
            later = leak * (jnp.roll(x, -1, 1) % 2)[..., None]
            return (jax.nn.one_hot(x, 2) * 0 + 16 + later) @ w

        return jb.Net(jb.Model(None, apply), {"params": jnp.eye(2)}, KEY)

    with jax.default_matmul_precision("bfloat16"):
        predict = jax.jit(lambda leak: text_track().predict(net(leak), jnp.zeros((2, 8), int)))
        assert np.isfinite(predict(0.0)).all() and np.isnan(predict(0.03)).all()


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        self.sow("intermediates", "size", x.std())
        x = nn.BatchNorm(use_running_average=not train)(models.linear(x, x.shape[-1], "up"))
        return x + nn.Dropout(0.5, deterministic=not train)(jnp.zeros_like(x))


@pytest.mark.slow
def test_remat_and_scan_change_no_weight_gradient_or_state():
    learned = plug_in("ideas", "no_rotary").Learned()
    plain = models.Transformer(11, 8, 2, models.Attention(4), Stateful(), positions=learned)
    start = jax.jit(lambda: initialise(plain, KEY, TOKENS))()

    def results(model):
        def loss(params):
            net = jb.Net(model, start | {"params": params}, KEY, train=True)
            logits, state = net.advance(TOKENS)
            return (logits**2).mean(), (state, net.sown(TOKENS), net.intermediates(TOKENS)["block_1"]["attention"])

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(start["params"])

    expected = results(plain)
    for options in ({"remat": True}, {"remat": True, "scan": True}):
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), results(plain.clone(**options)), expected
        )


def test_a_scanned_block_is_traced_once_and_muon_still_sees_each_matrix():
    muon = plug_in("ideas", "muon")

    def matmuls_and_hidden(depth):
        model = models.Transformer(11, 8, depth, models.Attention(4), scan=True)
        params = jax.eval_shape(model.init, KEY, TOKENS)["params"]

        def loss(params):
            with jax.default_matmul_precision("bfloat16"):
                return jb.Net(model, {"params": params}, KEY)(TOKENS).sum()

        names = [eqn.primitive.name for eqn in equations(trace(jax.grad(loss), params).jaxpr.eqns)]
        assert "scatter-add" not in names
        return names.count("dot_general"), len(muon.hidden_matrices(loss, params))

    (shallow, of_two), (deep, of_three) = matmuls_and_hidden(2), matmuls_and_hidden(3)
    assert shallow == deep and (of_two, of_three) == (12, 18)


def test_on_a_gpu_muon_takes_one_loop_for_each_shape(monkeypatch):
    muon, matrices = plug_in("ideas", "muon"), {"a": X, "b": W[:4], "c": W}
    lowered = jax.jit(muon.orthogonalise_each).trace(matrices).lower
    assert [lowered(lowering_platforms=(each,)).as_text().count("stablehlo.while") for each in ("cuda", "cpu")] == [
        2,
        3,
    ]
    monkeypatch.setattr(lax, "platform_dependent", lambda cpu, default: (cpu(), default()))
    apart, together = jax.jit(lambda: muon.orthogonalise_each(matrices))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), apart, together)


def test_weights_that_are_drawn_together_keep_their_values():
    model = models.Transformer(11, 8, 1, models.Attention(4), remat=True)

    def start(key):
        return model.init(jax.random.fold_in(key, 1), TOKENS)

    def plain(key):
        return model.clone(remat=False).init(jax.random.fold_in(key, 1), TOKENS)

    def draws(function):
        return [eqn.primitive.name for eqn in equations(trace(function, key).jaxpr.eqns)].count("random_bits")

    key = jax.random.key(0)
    assert draws(drawing_together(start)) == draws(start) - 3  # The attention's four matrices.
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-6), jax.jit(drawing_together(start))(key), jax.jit(plain)(key)
    )


@pytest.fixture
def with_kernel(monkeypatch):
    """cuDNN's attention can be traced and lowered once JAX believes that the library is there."""
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(attention, "_device_has_kernel", lambda time, head_size: True)


def kernels(function, *arguments):
    names = [eqn.primitive.name for eqn in equations(trace(function, *arguments).jaxpr.eqns)]
    return sum(name.startswith("dot_product_attention") for name in names)


def test_attention_is_fused_only_in_bfloat16_and_without_a_bias(with_kernel):
    def count(precision, positions, **options):
        model = models.Transformer(11, 8, 1, models.Attention(8, **options), positions=positions)
        with jax.default_matmul_precision(precision):
            return kernels(lambda: model.init_with_output(KEY, TOKENS)[0])

    assert count("bfloat16", models.Rotary()) == 1
    assert count("float32", models.Rotary()) == count("bfloat16", models.Rotary(), fused=False) == 0
    assert count("bfloat16", plug_in("ideas", "no_rotary").ALiBi()) == 0


@pytest.mark.slow
def test_a_chunk_with_fused_attention_lowers_for_cuda_and_second_derivatives_step_aside(with_kernel):
    @jb.arm(lr=LR)
    def curious(model, lr):
        def penalty(net, x, y):
            return optax.tree.norm(jax.grad(lambda params: net.with_params(params)(x).sum())(net.params))

        return jb.Recipe(model, optax.contrib.sophia(lr), penalty)

    whole = traced(text_track(depth=1, remat=True, scan=True), curious).whole
    per_run = [0, 0, 0, None, 0]
    chunk = [
        tree if axis is None else jax.tree.map(lambda a: jax.ShapeDtypeStruct((3, *a.shape), a.dtype), tree)
        for tree, axis in zip(whole.arguments, per_run, strict=True)
    ]
    text = jax.jit(jax.vmap(whole, per_run)).trace(*chunk).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax" in text and "__cudnn$fmhaSoftmaxBackward" in text


def test_the_fused_kernel_is_given_the_plain_attentions_problem(with_kernel, monkeypatch):
    heads = np.random.default_rng(0).normal(size=(3, 2, 3, 16, 8)).astype(np.float32)

    def mix(fused):
        with jax.default_matmul_precision("bfloat16"):
            return trace(lambda heads: models.Attention(8, fused=fused).mix(*heads, models.Positions()), heads)

    assert flops(mix(True).jaxpr) == 4 * 2 * 3 * 16 * 16 * 8 == pytest.approx(flops(mix(False).jaxpr), rel=0.25)
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: real(*a, **k | {"implementation": "xla"}))
    np.testing.assert_allclose(jax.jit(mix(True))(heads), jax.jit(mix(False))(heads), atol=0.03)
