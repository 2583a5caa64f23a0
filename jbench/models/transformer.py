"""A causal transformer, whose attention, feed-forward block, norm and positions an idea can swap."""

from collections.abc import Callable
from dataclasses import field
from operator import itemgetter
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbench.errors import JbenchError
from jbench.xla import attention as kernel
from jbench.xla.autocast import is_mixed

# Up to this vocabulary, mixed precision embeds by a matmul. A lookup's gradient is a scatter, and all its writes would
# contend for the same few rows.
_FEW_TOKENS = 512


def linear(x: Array, features: int, name: str) -> Array:
    """A dense layer as the transformer has them, for use inside a compact module.

    It has no bias, and its weights start normal with the variance 1 / inputs.

    Args:
        x: The input, with its features last.
        features: The number of outputs.
        name: The layer's name. Layers of one name and shape start with the same weights in every arm.

    Returns:
        The layer's output.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jbench as jb
        >>> class Head(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return jb.models.linear(x, 2, "out")
        >>> jax.eval_shape(Head().init_with_output, jax.random.key(0), jnp.ones((5, 3)))[0].shape
        (5, 2)
    """
    init = nn.initializers.normal(x.shape[-1] ** -0.5)
    return nn.Dense(features, use_bias=False, kernel_init=init, name=name)(x)


class Positions(nn.Module):
    """No positions at all, and the base of those that have some. Override the methods that you need.

    Examples:
        >>> import jax.numpy as jnp, jbench as jb
        >>> class Recency(jb.models.Positions):
        ...     def bias(self, scores):
        ...         return scores + 0.1 * jnp.arange(scores.shape[-1])
        >>> model = jb.models.with_positions(jb.models.Transformer(100), Recency())
    """

    def __call__(self, x: Array) -> Array:
        """The embedded tokens `[examples, time, width]`, which start with a variance of 1."""
        return x

    def rotate(self, x: Array) -> Array:
        """The queries or the keys `[examples, heads, time, head size]`, in every block."""
        return x

    def bias(self, scores: Array) -> Array:
        """The scores `[examples, heads, queries, keys]`, before the mask and the softmax, in every block."""
        return scores


class Rotary(Positions):
    """Rotary positions (Su et al., 2021): pairs of features turn by an angle that grows with the position.

    Attributes:
        base: The slowest pair turns by about 1 / base radians a token, and the fastest by 1.

    Examples:
        >>> import jax.numpy as jnp, jbench as jb
        >>> turned = jb.models.Rotary().rotate(jnp.ones((1, 1, 2, 2)))
        >>> [round(each, 2) for each in turned[0, 0, 1].tolist()]  # The second token's pair has turned by a radian.
        [-0.3, 1.38]
    """

    base: float = 1000.0

    def rotate(self, x: Array) -> Array:
        time, half = x.shape[-2], x.shape[-1] // 2
        angle = np.arange(time)[:, None] * self.base ** (-np.arange(half) / half)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Attention(nn.Module):
    """Causal softmax attention with several heads. Override `mix` to keep its projections and their weights.

    Attributes:
        head_size: The features of a head. There are width / head_size heads.
        fused: Whether cuDNN's kernel may stand in for `mix`. It does in bfloat16, on a GPU that has it, unless the
            positions have a `bias`.

    Examples:
        >>> import jbench as jb
        >>> class Sharper(jb.models.Attention):
        ...     def mix(self, query, key, value, positions):
        ...         return super().mix(2 * query, key, value, positions)
        >>> model = jb.models.with_attention(jb.models.Transformer(100), Sharper())
    """

    head_size: int = 32
    fused: bool = field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, x: Array, positions: Positions) -> Array:
        examples, time, width = x.shape
        if width % self.head_size:
            raise JbenchError(f"A width of {width} does not divide into heads of {self.head_size} features.")

        def heads(name: str) -> Array:
            return linear(x, width, name).reshape(examples, time, -1, self.head_size).swapaxes(1, 2)

        mixed = self.mix(heads("query"), heads("key"), heads("value"), positions)
        return linear(mixed.swapaxes(1, 2).reshape(x.shape), width, "out")

    def mix(self, query: Array, key: Array, value: Array, positions: Positions) -> Array:
        """What each token reads from itself and those before it. All are `[examples, heads, time, head size]`."""
        has_bias = type(positions).bias is not Positions.bias
        is_plain = query.shape == key.shape == value.shape and query.shape[-1] == self.head_size and not has_bias
        if self.fused and is_plain and kernel.can_fuse(*query.shape[-2:]):
            return kernel.fused(positions.rotate(query), positions.rotate(key), value).astype(value.dtype)
        scores = positions.rotate(query) @ positions.rotate(key).swapaxes(-1, -2) * self.head_size**-0.5
        past = np.tri(scores.shape[-1], dtype=bool)
        return nn.softmax(jnp.where(past, positions.bias(scores), -jnp.inf)) @ value


class FeedForward(nn.Module):
    """Two dense layers around an activation.

    Attributes:
        activation: Applied to the hidden layer.
        expansion: The hidden layer's width, over the model's.

    Examples:
        >>> import jax, jax.numpy as jnp, jbench as jb
        >>> model = jb.models.FeedForward(jax.nn.relu, expansion=2)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.ones((4, 16, 64)))[0].shape
        (4, 16, 64)
    """

    activation: Callable[[Array], Array] = nn.gelu
    expansion: int = 4

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        return linear(self.activation(linear(x, self.expansion * width, "up")), width, "down")


class Block(nn.Module):
    """Attention, then a feed-forward block. Each reads the norm of the residual stream, and adds to the stream."""

    attention: nn.Module
    feed_forward: nn.Module
    norm: nn.Module

    @nn.compact
    def __call__(self, x: Array, positions: Positions) -> Array:
        x += self.attention(self.norm.copy(name="attention_norm")(x), positions)
        return x + self.feed_forward(self.norm.copy(name="feed_forward_norm")(x))


class Transformer(nn.Module):
    """A decoder with its norms before each block, no biases, and an output layer apart from its embedding.

    It turns tokens `[examples, time]` into the logits of each next token, `[examples, time, vocabulary]`. Every block
    gets its own copy of `attention`, `feed_forward` and `norm`, and all share `positions`. A layer's first weights
    follow from its path, so swapping one part leaves the weights of the others as they were.

    Attributes:
        vocabulary: The number of different tokens.
        width: The features of the residual stream.
        depth: The number of blocks.
        attention: Called as `attention(x, positions)`. See `with_attention`.
        feed_forward: Called as `feed_forward(x)`. See `with_feed_forward`.
        norm: Called as `norm(x)`. See `with_norm`.
        positions: See `with_positions`.
        remat: Whether the gradient computes each block again, and so keeps only its input.
        scan: Whether one block is compiled and run in a loop. The weights keep their names and their first values, but
            dropout draws other masks, and a part cannot tell its block by its path.

    Examples:
        >>> import jax, jax.numpy as jnp, jbench as jb
        >>> model = jb.models.Transformer(vocabulary=100)
        >>> jax.eval_shape(model.init_with_output, jax.random.key(0), jnp.zeros((4, 16), int))[0].shape
        (4, 16, 100)
    """

    vocabulary: int
    width: int = 64
    depth: int = 2
    attention: nn.Module = Attention()
    feed_forward: nn.Module = FeedForward()
    norm: nn.Module = nn.RMSNorm()
    positions: Positions = Rotary()
    remat: bool = field(default=False, kw_only=True)
    scan: bool = field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(self.vocabulary, self.width, name="embed")
        by_matmul = is_mixed() and self.vocabulary <= _FEW_TOKENS
        x = nn.one_hot(tokens, self.vocabulary) @ embed.embedding if by_matmul else embed(tokens)
        # Without this factor the first blocks drown the tokens, and any idea that mends that would seem to win.
        x = self.positions(x * self.width**0.5)
        names = [f"block_{index}" for index in range(self.depth)]
        if self.scan and not self.is_initializing():
            x = _scanned(self, names, x)
        else:
            # Inside `remat` the first weights could not be drawn together, and would take minutes to compile for a GPU.
            block: Any = nn.remat(Block) if self.remat and not self.is_initializing() else Block
            for name in names:
                x = block(*_parts(self), name=name)(x, self.positions)
        return linear(self.norm(x), self.vocabulary, "head")


def _parts(model: Transformer) -> list[nn.Module]:
    return [part.copy(parent=None, name=None) for part in (model.attention, model.feed_forward, model.norm)]


def _scanned(model: Any, names: list[str], x: Array) -> Array:
    """The blocks as one loop. Their variables are stacked only here, so optimizers still see each matrix by itself."""
    variables, mutable = model.variables, model.scope.mutable
    blocks = [{kind: tree[name] for kind, tree in variables.items() if name in tree} for name in names]
    keys = {stream: jax.random.split(model.make_rng(stream), len(names)) for stream in model.scope.rngs}
    positions, of_positions = model.positions.unbind()

    def step(x: Array, own: Any) -> tuple[Array, Any]:
        block = Block(*_parts(model), parent=None).bind(own[0], rngs=own[1], mutable=mutable)
        x = block(x, positions.bind(of_positions, rngs=own[1]))
        return x, {kind: tree for kind, tree in block.variables.items() if model.is_mutable_collection(kind)}

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
    x, written = lax.scan(jax.checkpoint(step, prevent_cse=False) if model.remat else step, x, (stacked, keys))
    for kind, tree in written.items():
        for index, name in enumerate(names):
            model.put_variable(kind, name, jax.tree.map(itemgetter(index), tree))
    return x


def with_attention(model: Any, attention: nn.Module) -> Transformer:
    """A language track's model with another attention in every block.

    Args:
        model: The track's model.
        attention: A module called as `attention(x, positions)`, where `x` and the result are
            `[examples, time, width]`. It must not look ahead. Most are a subclass of `Attention` with its own `mix`.

    Returns:
        The new model, whose other weights start as the old one's do.

    Examples:
        >>> import jbench as jb
        >>> jb.models.with_attention(jb.models.Transformer(100), jb.models.Attention(head_size=16)).attention.head_size
        16
    """
    return _swapped(model, "attention", attention, nn.Module)


def with_feed_forward(model: Any, feed_forward: nn.Module) -> Transformer:
    """A language track's model with another feed-forward block in every block.

    Args:
        model: The track's model.
        feed_forward: A module that turns `[examples, time, width]` into the same shape.

    Returns:
        The new model, whose other weights start as the old one's do.

    Examples:
        >>> import jax, jbench as jb
        >>> model = jb.models.with_feed_forward(jb.models.Transformer(100), jb.models.FeedForward(jax.nn.relu))
    """
    return _swapped(model, "feed_forward", feed_forward, nn.Module)


def with_norm(model: Any, norm: nn.Module) -> Transformer:
    """A language track's model with another norm before each attention, each feed-forward block and the output.

    Args:
        model: The track's model.
        norm: A module that turns `[examples, time, width]` into the same shape, token by token.

    Returns:
        The new model, whose other weights start as the old one's do.

    Examples:
        >>> import flax.linen as nn, jbench as jb
        >>> model = jb.models.with_norm(jb.models.Transformer(100), nn.LayerNorm())
    """
    return _swapped(model, "norm", norm, nn.Module)


def with_positions(model: Any, positions: Positions) -> Transformer:
    """A language track's model with other positions.

    Args:
        model: The track's model.
        positions: A subclass of `Positions`, which may change the embedded tokens, the queries and keys, or the
            scores. `Positions()` itself gives none.

    Returns:
        The new model, whose other weights start as the old one's do.

    Examples:
        >>> import jbench as jb
        >>> model = jb.models.with_positions(jb.models.Transformer(100), jb.models.Rotary(base=10_000))
    """
    return _swapped(model, "positions", positions, Positions)


def _swapped(model: Any, name: str, part: Any, kind: type) -> Transformer:
    if not isinstance(model, Transformer):
        raise JbenchError(
            f"This idea swaps a transformer's {name.replace('_', '-')}, and the track's model is "
            f"{type(model).__name__}. Use --track language, or --data with a text file."
        )
    if not isinstance(part, kind):
        base = "jbench.models.Positions" if kind is Positions else "flax.linen.Module"
        hint = f" Write {part.__name__}(), with the brackets." if isinstance(part, type) else ""
        raise JbenchError(f"with_{name} takes an instance of {base}, not {part!r}.{hint}")
    changes: dict[str, Any] = {name: part}
    return model.clone(**changes)
