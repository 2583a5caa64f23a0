import re
from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import LR, TINY, data

import jbench as jb
from jbench.execution import jobs
from jbench.execution.plans import chunk_for
from jbench.execution.sweeps import JaxEvaluator, sweep
from jbench.xla.jaxprs import equations, flops
from jbench.xla.rewrites import for_cpu

RATES = [{"lr": 0.003}, {"lr": 0.03}, {"lr": 0.1}]


def test_a_seed_scores_the_same_among_8_and_64_and_beside_a_nan():
    few, many = jb.sweep(TINY, jb.adam, RATES, range(8)), jb.sweep(TINY, jb.adam, RATES, range(63, -1, -1))
    assert many.test.shape == (3, 64) and len(set(few.test.ravel())) == 24
    np.testing.assert_array_equal(few.test, many.test[:, :-9:-1])
    poisoned = jb.sweep(TINY, jb.adam, [RATES[0], {"lr": np.inf}, RATES[2]], range(8))
    assert np.isnan(poisoned.test[1]).all()
    np.testing.assert_array_equal(poisoned.test[::2], few.test[::2])


def test_new_seeds_and_floats_neither_trace_nor_compile_again():
    chex.clear_trace_counter()
    compiled = []

    @jb.arm(lr=LR, depth=[1, 2])
    @chex.assert_max_traces(n=4)  # For each depth, the weights' program and the run's.
    def deep(model, lr, depth):
        return jb.Recipe(jb.models.MLP(hidden=(8,) * depth), optax.adam(lr))

    def listen(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    first = jb.sweep(TINY, deep, [{"lr": 0.01, "depth": 2}, {"lr": 0.01, "depth": 1}], [0, 1])
    assert first.test[1].tolist() == jb.sweep(TINY, jb.adam, [{"lr": 0.01}], [0, 1]).test[0].tolist()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        jb.sweep(TINY, deep, [{"lr": lr, "depth": d} for lr in (0.02, 1) for d in (1, 2)], range(5, 30))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def test_a_float_can_shape_the_initial_weights():
    @jb.arm(scale=[1.0])
    def scaled(model, scale):
        return jb.Recipe(nn.Dense(1, kernel_init=nn.initializers.normal(scale)), optax.sgd(0.0))

    small, large = jb.sweep(TINY, scaled, [{"scale": 1e-3}, {"scale": 1e3}], [0]).test[:, 0]
    assert large > 1e3 * small


@pytest.mark.slow
def test_the_accelerator_plan_trains_all_at_once_or_what_fits():
    expected, chunks = jb.sweep(TINY, jb.adam, RATES, range(10)).test, []
    for memory in (None, 100_000):
        evaluator = JaxEvaluator(TINY, jb.Plan("accelerator", memory=memory))
        np.testing.assert_allclose(sweep(evaluator, jb.adam, RATES, range(10)).test, expected, rtol=1e-3)
        chunks.append(evaluator.chunk(evaluator.traced(jb.adam, RATES[0])))
    assert 1 < chunks[1] < 30 <= chunks[0]


@pytest.mark.parametrize("seeds", [256, 300, 1000, 4096])
def test_the_accelerator_plan_compiles_three_shapes_at_most_and_wastes_little(seeds):
    studies = [28, 12, 8, 5 * seeds, seeds]
    waves = [7, 5, *(3 * 2**wave for wave in range(seeds.bit_length() - 1)), seeds]
    for batches in (studies, waves):
        compiled, slots = [], 0
        for runs in batches:
            chunk = chunk_for(runs, compiled)
            compiled = sorted({*compiled, chunk})
            slots += -(-runs // chunk) * chunk
        assert len(compiled) <= 3 and sum(batches) > 0.8 * slots


def test_running_out_of_memory_halves_the_chunk(monkeypatch):
    real, widths = jobs.Job.compile, []

    def compile(job, chunking, wide):
        widths.append(chunking.chunk)
        if chunking.chunk > 8:
            kind = ValueError if len(widths) > 1 else jax.errors.JaxRuntimeError
            raise kind("RESOURCE_EXHAUSTED: Out of memory allocating 1 GiB")
        return real(job, chunking, wide)

    expected = jb.sweep(TINY, jb.adam, RATES, range(10)).test
    monkeypatch.setattr(jobs.Job, "compile", compile)
    np.testing.assert_allclose(
        sweep(JaxEvaluator(TINY, jb.Plan("accelerator")), jb.adam, RATES, range(10)).test, expected, rtol=1e-3
    )
    assert len(widths) == 3 and widths[0] == 32


@pytest.mark.slow
def test_data_that_all_seeds_share_is_held_once():
    fixed = jax.tree.map(np.asarray, data(jax.random.key(0)))
    evaluator = JaxEvaluator(replace(TINY, data=jax.jit(lambda key: fixed)))
    assert evaluator.task_facts().population == "same"
    assert [leaf.shape for leaf in jax.tree.leaves(evaluator.source.own.outputs)] == [(6, 40)]
    got = sweep(evaluator, jb.adam, RATES[:1], [5]).test[0, 0]
    assert got == pytest.approx(float(jb.fit(evaluator.track, jb.adam, RATES[0], 5).test), rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 4), {"kernel_size": (3,), "strides": 2, "padding": "CAUSAL"}),
        ((2, 6, 6, 4), {"kernel_size": (3, 2), "kernel_dilation": 2, "feature_group_count": 2}),
        ((2, 6, 5, 4), {"kernel_size": (3, 3), "padding": "VALID"}),
    ],
)
def test_rewritten_convolutions_keep_their_values_and_gradients(shape, options):
    conv, rng = nn.Conv(6, use_bias=False, **options), np.random.default_rng(0)
    kernels = rng.normal(size=(3, *options["kernel_size"], 4 // options.get("feature_group_count", 1), 6))
    f = jax.vmap(jax.value_and_grad(lambda k, x: jnp.sin(conv.apply({"params": {"kernel": k}}, x)).sum(), (0, 1)))
    arguments = jnp.asarray(kernels), jnp.asarray(rng.normal(size=(3, *shape)))
    chex.assert_trees_all_close(jax.jit(for_cpu(f))(*arguments), jax.jit(f)(*arguments), rtol=1e-3, atol=1e-3)
    convs = [
        e.params for e in equations(jax.make_jaxpr(for_cpu(f))(*arguments).eqns) if e.primitive.name.startswith("conv_")
    ]
    assert {(p["feature_group_count"], p["batch_group_count"], p["dimension_numbers"].lhs_spec[1]) for p in convs} == {
        (1, 1, len(shape) - 1)
    }


@pytest.mark.parametrize(("axes", "matmuls"), [((0, 1, 2), 1), ((3,), 1), ((1, 2), 0), ((0, 1, 3), 0)])
def test_large_sums_keep_their_values_and_those_for_a_bias_or_along_rows_become_matmuls(axes, matmuls):
    array = np.random.default_rng(0).normal(size=(64, 8, 8, 16)).astype(np.float32)
    total = for_cpu(lambda a: a.sum(axes))
    np.testing.assert_allclose(jax.jit(total)(array), array.sum(axes, dtype=float), atol=2e-3)
    assert sum(eqn.primitive is lax.dot_general_p for eqn in equations(jax.make_jaxpr(total)(array).eqns)) == matmuls


@pytest.mark.parametrize("widths", [(16, 40), (40, 16)])
def test_a_weight_gradient_keeps_its_value_and_becomes_a_plain_matmul_from_the_narrow_side(widths):
    x, g = (np.random.default_rng(w).normal(size=(64, 32, w)).astype(np.float32) for w in widths)
    rewritten = for_cpu(lambda x, g: (lax.dot_general(x, g, (((0, 1), (0, 1)), ((), ()))), x.sum(-1)))
    product, sums = jax.jit(rewritten)(x, g)
    np.testing.assert_allclose(product, np.einsum("bti,bto->io", x.astype(float), g), atol=1e-3)
    np.testing.assert_allclose(sums, x.sum(-1, dtype=float), atol=1e-4)
    eqns = list(equations(jax.make_jaxpr(rewritten)(x, g).eqns))
    (matmul,) = [eqn for eqn in eqns if eqn.primitive is lax.dot_general_p and eqn.outvars[0].aval.shape == (16, 40)]
    assert [var.aval.shape for var in matmul.invars] == [(16, 64 * 32), (64 * 32, 40)]
    # Without a barrier XLA would fold the transposition back into the matmul.
    assert any(eqn.primitive is lax.optimization_barrier_p and matmul.invars[0] in eqn.outvars for eqn in eqns)


@pytest.mark.slow
def test_a_convolutional_run_repeats_exactly():
    scores = jb.sweep(replace(jb.load_track("vision"), epochs=1), jb.adam, RATES[:1], [3] * 6).test
    assert np.isfinite(scores).all() and len(np.unique(scores)) == 1


@pytest.mark.slow
def test_no_batched_lapack_call_is_left_to_hang():
    def batched(f, *arguments):
        text = jax.jit(f).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
        calls = [line.rpartition(" : ")[2] for line in text.splitlines() if "@lapack_" in line]
        assert calls
        return any(re.search(r"tensor<(\d+x){3}", call) for call in calls)

    f = jax.vmap(lambda a: jnp.linalg.solve(a, a.T) + jnp.linalg.svd(a)[1] + jnp.linalg.qr(a)[1])
    a = jax.random.normal(jax.random.key(0), (3, 4, 4))
    assert batched(f, a) and not batched(for_cpu(f), a)
    np.testing.assert_allclose(jax.jit(for_cpu(f))(a), f(a), atol=1e-4)
    gru = replace(jb.load_track("sequence"), model=jb.models.Recurrent(nn.GRUCell(8)))
    assert not batched(
        jax.vmap(lambda key: jb.fit(gru, jb.adam, RATES[0], key).test), jax.random.split(jax.random.key(0))
    )


def test_flops_count_every_step_of_a_scan():
    def repeated(a):
        return lax.scan(lambda b, _: (b @ a, None), a, length=7)[0]

    assert flops(jax.make_jaxpr(repeated)(jnp.ones((5, 5))).jaxpr) == 7 * 2 * 5**3
    traced = JaxEvaluator(jb.load_track("tabular")).traced(jb.adam, RATES[0])
    assert traced.flops == pytest.approx(6 * traced.parameters * 400 * 12, rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.sweep(TINY, jb.adam, [{"rl": 0.1}], [0]), "nearest: lr"),
        (lambda: jb.sweep(TINY, jb.adam, [{}], [0]), "no value for lr"),
        (lambda: jb.sweep(TINY, jb.adam, RATES, [-1]), "A seed is"),
        (lambda: jb.sweep(TINY, jb.adam, RATES, []), "neither empty"),
        (lambda: jb.log_range(0, 1), "0 < low < high"),
        (lambda: jb.arm(a=range(20), b=range(20))(lambda model, a, b: None), "limits are 256"),
        (lambda: jb.arm()(lambda model, lr: None), "has no axis"),
        (lambda: jb.Idea(TINY, jb.adam, off={"alpha": 0}), "Unknown axis"),
        (lambda: jb.sweep("tabular:n_train=900000000", jb.adam, RATES, [0]), "limit"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(jb.JbenchError, match=message):
        call()


def test_a_setting_that_was_changed_in_place_is_traced_again():
    @jb.arm(options=[{"lr": 0.1}])
    def configured(model, options):
        return jb.Recipe(model, optax.sgd(options["lr"]))

    options = {"lr": 0.1}
    trained = jb.sweep(TINY, configured, [{"options": options}], [0]).test
    options["lr"] = 0.0
    assert jb.sweep(TINY, configured, [{"options": options}], [0]).test > trained
