"""The transformer against flax's and jax's own attention, its swaps, and the ideas for it."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jbench as jb
from jbench import models
from jbench.plugins.loading import plug_in

MODEL = models.Transformer(11, width=8, depth=1, attention=models.Attention(head_size=4))
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 6))
muon = plug_in("ideas", "muon")


def shapes(model, x=TOKENS):
    return jax.eval_shape(model.init, jax.random.key(0), x)["params"]


def size(model):
    return sum(leaf.size for leaf in jax.tree.leaves(shapes(model)))


def test_attention_is_causal_dot_product_attention():
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 2, 6, 4)).astype(np.float32)
    ours = jax.jit(partial(models.Attention(head_size=4).mix, positions=models.Positions()))(query, key, value)
    theirs = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True))(
        *(each.swapaxes(1, 2) for each in (query, key, value))
    )
    np.testing.assert_allclose(ours, theirs.swapaxes(1, 2), atol=1e-5)


def test_rotary_positions_multiply_each_pair_by_a_complex_phase():
    x = np.random.default_rng(0).normal(size=(1, 1, 6, 4)).astype(np.float32)
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(6)[:, None] * np.array([1, 0.1]))
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(jax.jit(models.Rotary(base=100).rotate)(x), expected, atol=1e-5)


@pytest.mark.slow
def test_swapped_parts_leave_the_other_weights_as_they_were():
    class Sigmoid(models.Attention):
        def mix(self, query, key, value, positions):
            return jnp.tril(nn.sigmoid(query @ key.swapaxes(-1, -2))) @ value

    other = models.with_norm(models.with_attention(MODEL, Sigmoid(head_size=4)), nn.LayerNorm())
    other = models.with_feed_forward(other, plug_in("ideas", "swiglu").GatedFeedForward())
    other = models.with_positions(other, plug_in("ideas", "no_rotary").Learned())
    key = jax.random.key(0, impl="rbg")  # It compiles far faster than the default.
    old, new = (flatten_dict(jax.jit(model.init)(key, TOKENS)["params"], sep="/") for model in (MODEL, other))
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert changed == {"block_0/feed_forward/up/kernel", "block_0/feed_forward/down/kernel"}
    assert {"positions/embedding", "block_0/feed_forward/gate/kernel", "block_0/attention_norm/bias"} < new.keys()


def test_each_block_has_its_own_weights_and_swiglu_has_as_many():
    plain = models.Transformer(109)
    assert size(plain) == 2 * 109 * 64 + 2 * 12 * 64**2 + 5 * 64
    gated = models.with_feed_forward(plain, plug_in("ideas", "swiglu").GatedFeedForward())
    assert size(gated) == pytest.approx(size(plain), rel=0.005)


def test_a_wrong_swap_names_the_way_out():
    with pytest.raises(jb.JbenchError, match="--track language"):
        models.with_norm(models.MLP(), nn.LayerNorm())
    with pytest.raises(jb.JbenchError, match=r"Write LayerNorm\(\)"):
        models.with_norm(MODEL, nn.LayerNorm)
    with pytest.raises(jb.JbenchError, match="Positions"):
        models.with_positions(MODEL, nn.LayerNorm())


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(11, 8)
        x = embed(x) + self.param("pos_embedding", nn.initializers.zeros, (6, 8))
        return embed.attend(nn.MultiHeadDotProductAttention(2, name="heads")(x))


class Misnamed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="b")(nn.Dense(4, name="a")(nn.Dense(4, name="c")(x)))


PROJECTIONS = ["query", "key", "value", "out"]


@pytest.mark.parametrize(
    ("model", "x", "layers"),
    [
        (models.MLP(hidden=(4, 4, 4)), np.ones((2, 3)), ["Dense_1", "Dense_2"]),
        (models.CNN(3), np.ones((2, 6, 6, 1)), ["Conv_1"]),
        (Misnamed(), np.ones((2, 3)), ["a"]),
        (Tied(), TOKENS, PROJECTIONS),
        (MODEL, TOKENS, [*PROJECTIONS, "up", "down"]),
    ],
)
def test_muon_finds_the_hidden_matrices(model, x, layers):
    hidden = muon.hidden_matrices(lambda params: model.apply({"params": params}, x).sum(), shapes(model, x))
    assert [name.split("/")[-2] for name in hidden] == layers


def test_muon_refuses_a_model_without_a_hidden_matrix():
    model, x = models.MLP(hidden=(4,)), np.ones((2, 3))
    with pytest.raises(jb.JbenchError, match="hidden matrix"):
        muon.hidden_matrices(lambda params: model.apply({"params": params}, x).sum(), shapes(model, x))


def test_muon_takes_the_steps_of_optax_muon_on_a_kernel_and_of_adamw_elsewhere():
    model, random = models.CNN(3, channels=(2, 4)), np.random.default_rng(0)
    x = random.normal(size=(8, 4, 4, 1)).astype(np.float32)
    start = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(np.float32) / 3, shapes(model, x))
    adamw = optax.adamw(0.01, weight_decay=0.3)
    kernel = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    theirs = optax.partition(
        {
            "muon": optax.contrib.muon(
                0.01,
                beta=0.5,
                weight_decay=0.3,
                consistent_rms=0.2,
                muon_weight_dimension_numbers=lambda params: jax.tree.map(lambda _: kernel, params),
            ),
            "adamw": adamw,
        },
        jax.tree.map(lambda leaf: "muon" if leaf.shape == (3, 3, 2, 4) else "adamw", start),
    )

    def loss(params):
        return jnp.mean(model.apply({"params": params}, x) ** 2)

    def last_step(optimizer):
        # optax corrects the bias of its momentum, which has died away after 20 steps.
        def step(state, grads):
            steps, state = optimizer.update(grads, state, start, value_fn=loss)
            return state, steps

        return jax.tree.map(lambda steps: steps[-1], jax.lax.scan(step, optimizer.init(start), gradients)[1])

    gradients = jax.tree.map(lambda leaf: random.normal(size=(20, *leaf.shape)).astype(np.float32), start)
    ours, expected = jax.jit(lambda: (last_step(muon.muon(lambda _: 0.01, adamw, 0.5)), last_step(theirs)))()
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), ours, expected)
