"""A family of models and optimizers, each trained by jbench and by the loop that its library's manual shows.

Most tests take a few steps through `Net` and `Optimizer` alone, since compiling a whole run for each would be slow.
"""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib
from support import LR, TINY

import jbench as jb
from jbench.training import optimizers
from jbench.training.network import initialise

KEY = jax.random.key(0)
X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), jnp.float32)
Y = X[:, :1] + 1
STEPS = 3


def mse(prediction):
    return jnp.mean((prediction - Y) ** 2)


def descend(params, grads):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)


def by_jbench(model, x=X, penalty=None):
    """The evaluation's prediction after a few steps in a scan, which holds the state to one structure and type."""

    def step(variables, key):
        def loss(params):
            net = jb.Net(model, {**variables, "params": params}, key, train=True)
            prediction, state = net.advance(x)
            return mse(prediction) + (penalty(net) if penalty else 0), state

        grads, state = jax.grad(loss, has_aux=True)(variables["params"])
        return {**state, "params": descend(variables["params"], grads)}, None

    def run():
        start = initialise(model, KEY, x, penalty)
        end, _ = jax.lax.scan(step, start, jax.random.split(KEY, STEPS))
        return start, jb.Net(model, end, KEY)(x)

    return jax.jit(run)()


# Linen


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train: bool):
        assert type(train) is bool
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(3)(x)))


class Masked(nn.Module):
    @nn.compact
    def __call__(self, x, mask=None, train=False):
        assert mask is None
        return Normed()(x, train)


class Decorated(nn.Module):
    def setup(self):
        self.inner = Normed()

    @partial(nn.remat, static_argnums=(2,))
    def __call__(self, x, train):
        return self.inner(x, train)


class ByField(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        return Normed()(x, self.train)


class ByMutability(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Normed()(x, self.is_mutable_collection("batch_stats"))


class ByStream(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Normed()(x, self.has_rng("noise"))


class Wrapper(nn.Module):
    model: nn.Module

    def __call__(self, x, **options):
        return self.model(x, **options)


class Counting(nn.Module):
    """State in a tuple, beside a sown value, in a type that widens."""

    @nn.compact
    def __call__(self, x, train):
        sums = self.variable("batch_stats", "sums", lambda: (jnp.zeros((), jnp.int32), jnp.zeros((), jnp.bfloat16)))
        if train and not self.is_initializing():
            sums.value = (sums.value[0] + 1, sums.value[1] + x.mean())
            self.sow("batch_stats", "seen", x)
        return self.perturb("out", nn.Dense(1)(x)) + 0.5 * sums.value[0] + sums.value[1]


Ensemble = nn.vmap(
    Normed,
    variable_axes={"params": 0, "batch_stats": 0},
    split_rngs={"params": True},
    in_axes=(None, None),
    axis_size=2,
)
REMAT = nn.remat(Normed, static_argnums=(2,))()


def with_flag(model):
    return model, lambda variables, train, **options: model.apply(variables, X, train, **options)


def without_flag(model):
    return model, lambda variables, train, **options: model.apply(variables, X, **options)


def like(model, plain):
    return model, lambda variables, train, **options: plain(train).apply(variables, X, **options)


class Fixed(nn.Module):
    """A plain loop's way to tell a wrapped model its mode."""

    model: nn.Module
    mode: bool

    def __call__(self, x):
        return self.model(x, self.mode)


LINEN = {
    "remat": with_flag(REMAT),
    "remat with no static argument": like(Wrapper(nn.remat(Normed)()), partial(Fixed, Normed())),
    "remat in a wrapper": like(Wrapper(REMAT), partial(Fixed, REMAT)),
    "remat of a method": with_flag(Decorated()),
    "remat with a default before the flag": (
        nn.remat(Masked, static_argnums=(3,))(),
        lambda variables, train, **options: Masked().apply(variables, X, None, train, **options),
    ),
    "jit": with_flag(nn.jit(Normed, static_argnums=(2,))()),
    "jit of a wrapper": like(nn.jit(Wrapper)(Normed()), partial(Fixed, Normed())),
    "vmap": with_flag(Ensemble()),
    "a field in a list": like(nn.Sequential([ByField()]), lambda train: nn.Sequential([ByField(train)])),
    "mutability as the mode": without_flag(ByMutability()),
    "a stream as the mode": without_flag(ByStream()),
    "state in a tuple": with_flag(Counting()),
}


@pytest.mark.parametrize("name", LINEN)
def test_a_linen_model_is_trained_as_by_a_plain_loop(name):
    model, apply = LINEN[name]
    start, prediction = by_jbench(model)

    def loss(params, state):
        out, state = apply({**state, "params": params}, True, mutable=["batch_stats"], rngs={"noise": KEY})
        return mse(out), state

    @jax.jit
    def plain(params, state):
        for _ in range(STEPS):
            grads, state = jax.grad(loss, has_aux=True)(params, state)
            params = descend(params, grads)
        return apply({**state, "params": params}, False)

    assert set(start) == {"params", "batch_stats"}
    np.testing.assert_allclose(prediction, plain(start["params"], {"batch_stats": start["batch_stats"]}), atol=1e-5)


class Auxiliary(nn.Module):
    """An autoencoder whose decoders only training uses: one through `sow`, and one through the penalty."""

    def setup(self):
        self.body, self.head, self.first, self.second = nn.Dense(3), nn.Dense(1), nn.Dense(1), nn.Dense(1)

    def __call__(self, x, train):
        if train:
            self.sow("extra", "loss", mse(self.first(self.body(x))), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return self.head(self.body(x))

    def everything(self, x):
        return sum(mse(layer(self.body(x))) for layer in (self.head, self.first, self.second))


def test_weights_that_only_training_uses_are_made_and_trained():
    model = Auxiliary()
    start, prediction = by_jbench(
        model, penalty=lambda net: net.sown(X)["extra"]["loss"] + mse(net.second(net.body(X)))
    )

    @jax.jit
    def plain():
        variables = first = model.init(KEY, X, method="everything")
        for _ in range(STEPS):
            variables = descend(variables, jax.grad(partial(model.apply, method="everything"))(variables, X))
        return first, model.apply(variables, X, False)

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), (start, prediction), plain())


class Noise(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        return carry, self.param("w", nn.ones, ()) * jax.random.normal(self.make_rng("noise"))


class Repeated(nn.Module):
    split_rngs: tuple

    @nn.compact
    def __call__(self, x):
        return nn.scan(Noise, variable_broadcast="params", split_rngs=dict(self.split_rngs), length=4)()(x, None)[1]


class Sampling(nn.Module):
    @nn.compact
    def __call__(self, x, z_rng):
        return self.param("w", nn.ones, ()) * jax.random.normal(z_rng, (4,))


class NnxNoise(nnx.Module):
    def __init__(self, rngs, seed=None):
        self.w, self.rngs = nnx.Param(jnp.ones(())), rngs if seed is None else nnx.Rngs(seed)

    def __call__(self, x):
        return self.w * jax.random.normal(self.rngs.noise(), (4,))


class NeedsRngs(NnxNoise):
    def __call__(self, x, rngs):
        return self.w * jax.random.normal(rngs.noise(), (4,))


class TakesRngs(NnxNoise):
    def __call__(self, x, *, rngs=None):
        return self.w * (jnp.zeros(4) if rngs is None else jax.random.normal(rngs.noise(), (4,)))


def draws(model, train=True):
    """What the model gives at two steps."""

    def at(key):
        return jb.Net(model, initialise(model, KEY, X), key, train)(X)

    return np.asarray(jax.jit(jax.vmap(at))(jax.random.split(KEY)))


NOISY = {
    "own stream in a scan": Repeated((("params", False), ("noise", True))),
    "a key as an argument": Sampling(),
    "NNX, stored": nnx.bridge.to_linen(NnxNoise),
    "NNX, seeded by itself": nnx.bridge.to_linen(NnxNoise, seed=0),
    "NNX, required": nnx.bridge.to_linen(NeedsRngs),
    "NNX, optional": nnx.bridge.to_linen(TakesRngs),
}


@pytest.mark.parametrize("name", NOISY)
def test_no_random_draw_repeats(name):
    assert len(np.unique(draws(NOISY[name]))) == 8


def test_streams_stay_shared_or_absent_where_the_model_says_so():
    assert len(np.unique(draws(Repeated((("params", True), ("noise", False)))))) == 2
    assert not draws(NOISY["NNX, optional"], train=False).any()


# NNX


def adapted():
    """A new class at each call, as when its file is loaded again."""

    class Gain(nnx.Param):
        pass

    class Sums(nnx.Variable):
        pass

    class Adapted(nnx.Module):
        def __init__(self, rngs):
            rngs = nnx.Rngs(0)
            self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, momentum=0.5, rngs=rngs)])
            self.adapter, self.gain = nnx.LoRA(3, 3, 1, rngs=rngs), Gain(jnp.ones(()), tag="scalar")
            self.sums, self.table, self.training = Sums((jnp.zeros(()), jnp.zeros(()))), jnp.arange(3.0), True

        def __call__(self, x):
            if self.training:
                self.sums.set_value((self.sums[0] + 0.1, self.sums[1] + x.mean()))
            h = self.layers[1](self.layers[0](x))
            return self.gain * (self.adapter(h) + h @ self.table[:, None] / 3) + sum(self.sums.get_value())

    return Adapted


class Projection(nnx.Module):
    def __init__(self, rngs):
        self.w, self.directions = nnx.Param(jnp.ones(())), jax.random.normal(rngs.params(), (4,))

    def scaled(self):
        assert isinstance(self.directions, jax.Array)
        return self.w * self.directions

    def __call__(self, x):
        return self.scaled()


def test_an_array_that_an_nnx_module_draws_when_it_is_built_stays_fixed():
    model = nnx.bridge.to_linen(Projection)
    first, second = draws(model)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(jb.Net(model, initialise(model, KEY, X), KEY).scaled(), first, rtol=1e-6)


def test_an_nnx_model_is_trained_as_by_a_plain_nnx_loop():
    @jax.jit
    def plain():
        model = adapted()(None)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(STEPS):
            optimizer.update(model, nnx.grad(lambda model: mse(model(X)))(model))
        model.eval(training=False)
        return model(X)

    jax.eval_shape(lambda: initialise(nnx.bridge.to_linen(adapted()), KEY, X))
    kind = adapted()
    start, prediction = by_jbench(nnx.bridge.to_linen(lambda rngs: kind(rngs)))
    assert set(start["params"]) == {"layers", "adapter", "gain"}
    np.testing.assert_allclose(prediction, plain(), atol=1e-5)


# Recurrent cells


class Busy(jb.models.Cell):
    """A cell with a constant, BatchNorm and a sown value."""

    @nn.compact
    def __call__(self, h, x, train):
        w = self.variable("constants", "w", lambda: 0.5 * jnp.eye(self.features)).value
        h = jnp.tanh(h @ w + nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(self.features)(x)))
        self.sow("losses", "activity", h.mean())
        return h, h


def test_a_cell_keeps_its_state_and_sows_at_every_time_step():
    model, x = jb.models.Recurrent(Busy(3)), X[..., None]

    @jax.jit
    def both():
        variables = initialise(model, KEY, x)
        net = jb.Net(model, variables, KEY, train=True)
        got = net.advance(x)[1]["batch_stats"]["cell"], net.sown(x)["losses"]["cell"]["activity"][0]
        own, h = {name: tree["cell"] for name, tree in variables.items()}, jnp.zeros((4, 3))
        for now in x.swapaxes(0, 1):
            (h, _), written = Busy(3).apply(own, h, now, True, mutable=["batch_stats", "losses"])
            own |= written
        return got, (own["batch_stats"], jnp.stack(own["losses"]["activity"]))

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), *both())
    assert np.isfinite(by_jbench(model, x)[1]).all()


# Optimizers

W = {"a": {"w": jnp.ones(3)}, "b": jnp.ones(3)}
LABELS = {"a": "first", "b": "second"}
SGD, CLIP = optax.sgd(0.1, momentum=0.5), optax.clip_by_global_norm(1.0)


def bowl(w):
    return jnp.sum((w["a"]["w"] - X[0]) ** 2) + jnp.sum((w["b"] * X[1]) ** 2)


def scored_by_jbench(transform, steps=5):
    optimizer, w = optimizers.Optimizer(jb.Recipe(None, transform)), W
    state = optimizer.init(w, KEY)
    for _ in range(steps):
        updates, state = optimizer.update(jax.grad(bowl)(w), state, w, bowl(w), bowl)
        w = optax.apply_updates(w, updates)
    return optimizer.eval_params(state, w)


def visited(transform, w=W, state=None, steps=5, **extras):
    """The weights after each step of a plain loop, and the last state."""
    state, path = transform.init(w) if state is None else state, []
    for _ in range(steps):
        updates, state = transform.update(jax.grad(bowl)(getattr(w, "fast", w)), state, w, **extras)
        path.append(w := optax.apply_updates(w, updates))
    return path, state


def average(path, decay=0.7):
    weights = decay ** np.arange(len(path))[::-1]
    return jax.tree.map(lambda *ws: np.average(ws, axis=0, weights=weights), *path)


def assert_close(got, expected):
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), got, expected)


def lookahead(inner=SGD):
    return optax.lookahead(inner, 2, 0.5)


@pytest.mark.parametrize(
    ("transform", "starts_from_both"),
    [
        (lookahead(), True),
        (optax.chain(CLIP, lookahead(), optax.scale(0.5)), True),
        (optax.named_chain(("clip", CLIP), ("inner", optax.chain(lookahead()))), True),
        (optax.chain(optax.trace(0.5), lookahead()), False),
        (optax.chain(lookahead(), optax.trace(0.5)), True),
        (optax.inject_hyperparams(lambda lr: lookahead(optax.sgd(lr)))(0.1), True),
    ],
)
def test_lookahead_is_scored_at_its_slow_weights_wherever_it_stands(transform, starts_from_both):
    both = optax.LookaheadParams.init_synced(W)
    path, _ = visited(transform, both, transform.init(both if starts_from_both else W))
    assert_close(scored_by_jbench(transform), path[-1].slow)


def test_lookahead_where_optax_cannot_run_it_is_refused_with_the_way_out():
    with pytest.raises(jb.JbenchError, match="outermost"):
        scored_by_jbench(optax.chain(optax.add_decayed_weights(0.1), lookahead()))


@pytest.mark.parametrize(
    ("wrap", "every"),
    [
        (lambda inner: optax.chain(CLIP, inner, optax.scale(0.3), optax.add_decayed_weights(-0.1)), 1),
        (lambda inner: optax.MultiSteps(optax.chain(inner, optax.scale(0.3)), 2), 2),
        (lambda inner: optax.apply_if_finite(inner, 1), 1),
        (lambda inner: optax.inject_hyperparams(lambda by: optax.chain(inner, optax.scale(by)))(0.3), 1),
        (optax.flatten, 1),
    ],
)
def test_an_average_is_of_the_weights_that_training_visits(wrap, every):
    path, _ = visited(optax.GradientTransformation(wrap(SGD).init, jax.jit(wrap(SGD).update)))
    wrapped = wrap(jb.averaged(SGD, 0.7))
    got = scored_by_jbench(optax.GradientTransformation(wrapped.init, jax.jit(wrapped.update)))
    assert_close(got, average(path[every - 1 :: every]))


def test_averages_and_lookahead_nest():
    path, _ = visited(lookahead(), optax.LookaheadParams.init_synced(W))
    assert_close(scored_by_jbench(jb.averaged(lookahead(), 0.7)), average([each.fast for each in path]))
    after = optax.chain(lookahead(), jb.averaged(optax.identity(), 0.7))
    assert_close(scored_by_jbench(after), average([each.slow for each in path]))


def test_each_part_of_a_partition_is_scored_at_its_own_weights():
    free = contrib.schedule_free_sgd(0.1)
    got = scored_by_jbench(optax.partition({"first": free, "second": jb.averaged(SGD, 0.7)}, LABELS))
    path, state = visited(free)
    expected = {"a": contrib.schedule_free_eval_params(state, path[-1])["a"], "b": average(visited(SGD)[0])["b"]}
    assert_close(got, expected)


def test_schedule_free_inside_sam_is_scored_at_its_evaluation_weights():
    sam = contrib.sam(contrib.schedule_free_sgd(0.1), optax.sgd(0.05), opaque_mode=True)
    path, state = visited(sam, grad_fn=lambda w, _: jax.grad(bowl)(w))
    assert_close(scored_by_jbench(sam), contrib.schedule_free_eval_params(state.opt_state, path[-1]))


def test_an_update_need_not_take_params():
    halved = optax.GradientTransformation(lambda w: (), lambda grads, state: (optax.tree.scale(-0.1, grads), state))
    assert_close(scored_by_jbench(halved), visited(optax.sgd(0.1))[0][-1])


@pytest.mark.parametrize("wrap", [lambda inner: inner, optax.chain, jb.averaged])
def test_a_wrong_return_is_told_from_an_error_inside_the_update(wrap):
    def slip(grads, state, params=None):
        rows, columns = grads["b"].shape
        return grads, (rows, columns)

    with pytest.raises(ValueError, match="values to unpack") as raised:
        scored_by_jbench(wrap(optax.GradientTransformation(lambda w: (), slip)))
    assert "must return" not in str(raised.value)
    with pytest.raises(jb.JbenchError, match="must return"):
        scored_by_jbench(wrap(optax.GradientTransformation(lambda w: (), lambda grads, state, params: None)))


@pytest.mark.slow
def test_a_traced_rate_trains_bfloat16_as_a_plain_number_does():
    def build(model, lr):
        return jb.Recipe(model, optax.apply_if_finite(contrib.schedule_free_adamw(lr), 1))

    track = replace(TINY, model=nn.Dense(1, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16), batch_size=40)
    traced, plain = (
        jb.sweep(track, jb.arm(lr=axis)(build), [{"lr": 0.1}], [0]).test for axis in (LR, jb.static([0.1]))
    )
    assert traced == pytest.approx(plain, rel=0.02)


def test_a_state_that_widens_can_be_scanned():
    transform = optax.chain(optax.scale(jnp.float32(-0.1)), optax.trace(0.5))
    optimizer, w = optimizers.Optimizer(jb.Recipe(None, transform)), optax.tree.cast(W, jnp.bfloat16)
    assert optax.tree.dtype(optimizer.init(w, KEY)) == optax.tree.dtype(transform.update(w, transform.init(w))[1])


def test_the_notes_say_what_muon_reached():
    params = jax.eval_shape(jb.models.CNN(2, (4,), (1,)).init, KEY, jnp.ones((1, 2, 2, 1)))["params"]
    assert optimizers.notes(jb.Recipe(None, optax.chain(CLIP, contrib.muon(0.1))), params) == [
        f"Muon updates {32 / 74:.1%} of the model's weights: Dense_0/kernel. "
        "The rest go to Adam: Conv_0/kernel, Conv_0/bias, Dense_0/bias."
    ]
    assert "none" in optimizers.notes(jb.Recipe(None, contrib.muon(0.1)), params["Conv_0"])[0]
    assert optimizers.notes(jb.Recipe(None, optax.adam(0.1)), params) == []
