"""One run, against plain loops written from flax's and optax's documentation."""

from dataclasses import replace
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import LR, TINY, data

import jbench as jb
from jbench.training import loop
from jbench.training.batches import draw

KEY = jax.random.key(3)


def arm_of(make):
    return jb.arm(lr=LR)(lambda model, lr: make(model, lr))


def one(make, track=TINY, lr=0.01):
    return jb.sweep(track, arm_of(make), [{"lr": lr}], [3]).test[0, 0]


@cache
def seed(model=TINY.model):
    """The seed's test split, batches and initial variables."""

    def draw_and_start(key):
        drawn = draw(TINY, key)
        return drawn, loop.Training(TINY, jb.Recipe(model, optax.identity()), key, drawn).start()

    drawn, variables = jax.device_get(jax.jit(draw_and_start)(KEY))
    x, y = drawn.splits.train
    batches = [(x[row[i : i + 16]], y[row[i : i + 16]]) for row in drawn.order for i in range(0, len(row), 16)]
    return drawn.splits.test, batches, variables


def mse(variables, x, y, model=TINY.model, **flags):
    return jnp.mean((model.apply(variables, x, **flags) - y) ** 2)


def plain_loop(
    optimizer, extras=lambda *_: {}, final=lambda state, w: w, penalty=lambda w: 0, model=TINY.model, rel=2e-3
):
    test, batches, w = seed(model)
    state = jax.jit(optimizer.init)(w)

    @jax.jit
    def step(w, state, x, y):
        def f(w):
            return mse(w, x, y, model) + penalty(w)

        value, grad = jax.value_and_grad(f)(w)
        updates, state = optimizer.update(grad, state, w, **extras(value, grad, f))
        return optax.apply_updates(w, updates), state

    for batch in batches:
        w, state = step(w, state, *batch)
    return pytest.approx(float(jax.jit(lambda state, w: mse(final(state, w), *test, model))(state, w)), rel=rel)


@pytest.fixture(scope="module")
def plain_adam():
    return plain_loop(optax.adam(0.01))


def test_a_vmapped_run_and_fit_agree_with_a_plain_loop(plain_adam):
    assert jb.sweep(TINY, jb.adam, [{"lr": 0.1}, {"lr": 0.01}], [9, 3]).test[1, 1] == plain_adam
    fit = jb.fit(TINY, jb.adam, {"lr": 0.01}, KEY)
    assert fit.test == plain_adam
    assert fit.train_curve.shape == (6,) and fit.validation_curve[-1] == pytest.approx(float(fit.validation))


@pytest.mark.slow
def test_lbfgs_agrees_with_a_plain_loop():
    """In float64: on mini-batches L-BFGS magnifies float32's rounding to a few percent of the score."""

    class Double(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1, param_dtype=float)(nn.relu(nn.Dense(8, param_dtype=float)(x)))

    def extras(value, grad, f):
        return {"value": value, "grad": grad, "value_fn": f}

    with jax.enable_x64(True):
        got = one(lambda _, lr: jb.Recipe(Double(), optax.lbfgs()))
        assert got.dtype == np.float64 and got == plain_loop(optax.lbfgs(), extras, model=Double(), rel=1e-6)


@pytest.mark.slow
def test_schedule_free_in_a_chain_is_scored_at_its_evaluation_weights():
    def make(lr):
        return optax.chain(optax.clip(10.0), optax.contrib.schedule_free_adamw(lr))

    got = one(lambda model, lr: jb.Recipe(model, make(lr)), lr=0.05)
    assert got == plain_loop(make(0.05), final=lambda state, w: optax.contrib.schedule_free_eval_params(state[1], w))
    assert got != plain_loop(make(0.05))


@pytest.mark.slow
def test_averaged_weights_are_scored():
    def tracking(steps, state, w):
        return steps, jax.tree.map(lambda a, w, s: 0.8 * a + 0.2 * (w + s), state, w, steps)

    optimizer = optax.chain(optax.adam(0.01), optax.GradientTransformation(optax.tree.zeros_like, tracking))
    expected = plain_loop(optimizer, final=lambda state, w: optax.tree.scale(1 / (1 - 0.8**18), state[1]))
    assert one(lambda model, lr: jb.Recipe(model, jb.averaged(optax.adam(lr), 0.8))) == expected


@pytest.mark.slow
def test_a_penalty_and_a_schedule_over_the_steps():
    @jb.arm(lr=LR)
    def decayed(model, lr, steps):
        optimizer = optax.adam(optax.cosine_decay_schedule(lr, steps))
        return jb.Recipe(model, optimizer, lambda net, x, y: 0.1 * optax.tree.norm(net.params, squared=True))

    expected = plain_loop(
        optax.adam(optax.cosine_decay_schedule(0.05, 18)), penalty=lambda w: 0.1 * optax.tree.norm(w, squared=True)
    )
    assert jb.sweep(TINY, decayed, [{"lr": 0.05}], [3]).test[0, 0] == expected


@pytest.mark.slow
def test_an_optimizers_noise_differs_between_seeds():
    noise_only = arm_of(
        lambda model, lr: jb.Recipe(model, optax.chain(optax.scale(0.0), optax.add_noise(lr, 0, key=0)))
    )
    kernel = jax.vmap(lambda key: jb.fit(TINY, noise_only, {"lr": 1e6}, key).params["Dense_0"]["kernel"])
    kernels = jax.jit(kernel)(jax.random.split(KEY))
    assert abs(np.corrcoef(kernels.reshape(2, -1))[0, 1]) < 0.6


def test_a_users_own_type_error_is_not_hidden():
    def update(grads, state, params, **extras):
        return (lambda: grads)(value=extras["value"]), state

    with pytest.raises(TypeError, match="unexpected keyword argument 'value'"):
        one(lambda model, lr: jb.Recipe(model, optax.GradientTransformationExtraArgs(lambda w: (), update)))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        h = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(8, use_bias=False)(x))
        self.sow("activity", "h", h)
        return nn.Dense(1)(nn.Dropout(0.2, deterministic=not train)(nn.relu(h)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(3, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x)))))


def nnx_mode(train):
    return {"nnx_method": lambda module, x: (module.train if train else module.eval)() or module(x)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mode"), [(Linen(), lambda train: {"train": train}), (nnx.bridge.to_linen(Nnx), nnx_mode)]
)
def test_batchnorm_and_dropout_agree_with_a_one_seed_loop(model, mode):
    test, batches, variables = seed(model)
    w, stats, optimizer = variables["params"], variables["batch_stats"], optax.adam(0.01)
    state = optimizer.init(w)

    @jax.jit
    def step(w, stats, state, t, x, y):
        key = jax.random.fold_in(loop.Stream.DROPOUT.of(KEY), t)
        rngs = {"params": key, "dropout": jax.random.fold_in(key, 1), "default": jax.random.fold_in(key, 2)}

        def loss(w):
            out, new = model.apply(
                {"params": w, "batch_stats": stats}, x, rngs=rngs, mutable=["batch_stats"], **mode(True)
            )
            return jnp.mean((out - y) ** 2), new["batch_stats"]

        grads, stats = jax.grad(loss, has_aux=True)(w)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(w, updates), stats, state

    for t, batch in enumerate(batches):
        w, stats, state = step(w, stats, state, t, *batch)
    score = jax.jit(lambda variables: mse(variables, *test, model=model, rngs={"default": KEY}, **mode(False)))
    expected = score({"params": w, "batch_stats": stats})
    assert one(lambda _, lr: jb.Recipe(model, optax.adam(lr))) == pytest.approx(float(expected), rel=1e-3)


class Wrapper(nn.Module):
    model: nn.Module

    def setup(self):
        nn.share_scope(self, self.model)

    def __call__(self, x):
        return self.model(x)


class ByField(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        return Linen()(x, self.train)


@pytest.mark.parametrize("model", [Linen(), ByField()])
def test_a_wrapper_does_not_switch_off_the_training_mode(model):
    variables, x = seed(model)[2], jnp.arange(12.0).reshape(4, 3)
    plain, wrapped = ([jb.Net(m, variables, KEY, train)(x) for train in (True, False)] for m in (model, Wrapper(model)))
    np.testing.assert_array_equal(plain, wrapped)
    assert (plain[0] != plain[1]).all()


@pytest.mark.slow
def test_evaluation_weights_keep_batchnorm_statistics_by_the_models_own_rule():
    halved = arm_of(lambda _, lr: jb.Recipe(Linen(), optax.sgd(lr), eval_params=lambda _, w: optax.tree.scale(0.5, w)))
    _, batches, variables = seed(Linen())
    mean, variance = 0, 1
    for x, _ in batches:
        h = np.asarray(x) @ np.asarray(variables["params"]["Dense_0"]["kernel"]) / 2
        mean, variance = 0.9 * mean + 0.1 * h.mean(0), 0.9 * variance + 0.1 * h.var(0)
    stats = jb.fit(TINY, halved, {"lr": 0.0}, KEY).variables["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose([stats["mean"], stats["var"]], [mean, variance], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_an_average_that_changes_nothing_scores_as_its_optimizer_with_batchnorm():
    plain = one(lambda _, lr: jb.Recipe(Linen(), optax.adam(lr)))
    assert one(lambda _, lr: jb.Recipe(Linen(), jb.averaged(optax.adam(lr), 0.0))) == pytest.approx(plain, rel=1e-5)


@pytest.mark.slow
def test_pytrees_attention_and_all_that_a_penalty_can_use():
    class Attending(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.MultiHeadDotProductAttention(2, name="attention")(nn.Dense(4)(x["tokens"])).mean(1)
            self.sow("losses", "h", h)
            return {"y": nn.Dense(1)(jnp.concatenate([h, x["flat"]], 1))}

    def trees(key):
        return jb.Splits(*(({"tokens": x[..., None], "flat": x}, {"y": y}) for x, y in data(key)))

    def penalty(net, x, y):
        slope = jax.jvp(net, (x,), (optax.tree.random_like(net.key, x),))[1]["y"]
        assert net.intermediates(x)["attention"]["__call__"][0].shape[1:] == (3, 4)
        return jnp.mean(slope**2) + jnp.mean(net.sown(x)["losses"]["h"][0] ** 2)

    track = replace(TINY, data=trees, model=Attending(), loss=lambda p, y: jb.losses.squared_error(p["y"], y["y"]))
    track = replace(track, batch_size=20, epochs=9)  # With no smaller last batch, the step is compiled once.
    arm = jb.arm(weight=[0.0])(lambda m, weight: jb.Recipe(m, optax.adam(0.1), lambda *a: weight * penalty(*a)))
    free, held = jb.sweep(track, arm, [{"weight": 0.0}, {"weight": 30.0}], [0], chunk=1).test[:, 0]
    assert free < 0.3 < held


@pytest.mark.slow
def test_a_hyper_gradient_agrees_with_a_difference_quotient():
    smooth = replace(TINY, batch_size=20, model=jb.models.MLP(hidden=(8,), activation=jnp.tanh))
    sgd = arm_of(lambda model, lr: jb.Recipe(model, optax.sgd(lr)))
    score = jax.jit(jax.value_and_grad(lambda lr: jb.fit(smooth, sgd, {"lr": lr}, KEY).validation))
    assert score(0.02)[1] == pytest.approx(float(score(0.0201)[0] - score(0.0199)[0]) / 2e-4, rel=1e-2)


def reshaped(shape):
    return lambda key: jb.Splits(*((x, y.reshape(len(y), *shape)) for x, y in data(key)))


@pytest.mark.parametrize(
    ("outputs", "target", "loss"),
    [
        (1, (), lambda p, y: (p - y) ** 2),
        (1, (), lambda p, y: jnp.mean((p - y) ** 2, -1)),
        (1, (), jax.jit(lambda p, y: optax.l2_loss(p + 0 * y).mean(-1))),
        (3, (1,), lambda p, y: jnp.mean((p - y) ** 2, -1)),
        (3, (1,), jb.losses.squared_error),
        (1, (1,), lambda p, y: jnp.mean((p - y) ** 2)),
    ],
)
def test_a_loss_that_would_be_silently_wrong_is_refused(outputs, target, loss):
    track = replace(TINY, data=reshaped(target), model=jb.models.MLP(outputs), loss=loss)
    with pytest.raises(jb.JbenchError, match="shape"):
        jb.fit(track, jb.adam, {"lr": 0.01}, KEY)


@pytest.mark.parametrize("loss", [jb.losses.squared_error, lambda p, y: (p[:, 0] - y) ** 2])
def test_a_loss_that_handles_the_shapes_is_right(loss, plain_adam):
    assert jb.fit(replace(TINY, data=reshaped(()), loss=loss), jb.adam, {"lr": 0.01}, KEY).test == plain_adam


def test_an_axis_that_cannot_be_traced_names_static(plain_adam):
    def build(model, lr, rate):
        return jb.Recipe(model, optax.adam(lr) if rate > 0.1 else optax.sgd(lr))

    with pytest.raises(jb.JbenchError, match=r"rate=jbench\.static"):
        jb.sweep(TINY, jb.arm(lr=LR, rate=[0.5])(build), [{"lr": 0.01}], [3])
    assert jb.sweep(TINY, jb.arm(lr=LR, rate=jb.static([0.5]))(build), [{"lr": 0.01}], [3]).test[0, 0] == plain_adam


def test_losses_agree_with_optax_and_a_nan_hides_behind_no_accuracy():
    logits, labels = jax.random.normal(KEY, (5, 3)), jnp.array([0, 2, 1, 1, 0])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    np.testing.assert_allclose(jb.losses.cross_entropy(logits, labels), expected, rtol=1e-6)

    def classes(key):
        return jb.Splits(*((x, (y[:, 0] > 0).astype(int)) for x, y in data(key)))

    track = jb.Track(
        "classes", classes, jb.models.MLP(2, (8,)), jb.losses.cross_entropy, 3, 40, jb.losses.accuracy, False
    )
    good, bad = jb.sweep(track, jb.adam, [{"lr": 0.1}, {"lr": np.inf}], [0]).test[:, 0]
    assert good > 0.6 and np.isnan(bad)
