"""NNX modules behind flax's bridge to linen, treated as a plain NNX loop treats them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


class BareArray(nnx.Variable[Array]):
    """An array that a module keeps as a plain attribute, such as a random projection."""


def hold_arrays(module: Any) -> None:
    """Make variables of the module's bare arrays. The bridge would draw them anew at each call."""
    for node in parts(module):
        for name, value in list(vars(node).items()):
            if isinstance(value, jax.Array):
                setattr(node, name, nnx.data(BareArray(value)))


@contextlib.contextmanager
def arrays_released(module: Any) -> Iterator[None]:
    """While the module's own code runs, its arrays are bare again."""
    for node in parts(module):
        for name, value in list(vars(node).items()):
            if isinstance(value, BareArray):
                array = value.get_value()
                setattr(node, name, nnx.data(array) if nnx.is_data(array) else nnx.static(array))
    yield
    hold_arrays(module)


def built(build: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any], key: Array) -> Any:
    """The module, with `key` folded into the streams that it seeds by itself, as in `nnx.Rngs(0)`.

    The bridge does not carry a stream's counter from step to step, so these would repeat their draws.
    """
    module = build(*arguments, **options)
    own = _stream_keys(module)
    if not own:
        return module
    # A stream is the module's own if other `rngs` leave it as it is. The compiler drops the rest of this twin.
    twin = module
    if "rngs" in options:
        twin = build(*arguments, **{**options, "rngs": nnx.Rngs(**dict.fromkeys(options["rngs"], 0))})
    for stream, other in zip(own, _stream_keys(twin), strict=True):
        keys = stream.get_value()
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), jax.random.bits(key, dtype=jnp.uint32))
        stream.set_value(jnp.where(keys == other.get_value(), folded.reshape(keys.shape), keys))
    return module


def register_collections(module: Any) -> set[str]:
    """The collections in which the bridge will put the module's subclasses of `nnx.Param`."""
    trained = set()
    for kind in {type(node) for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)}:
        if issubclass(kind, nnx.RngState):
            continue
        try:
            name = nnx.variable_name_from_type(kind)
        except ValueError:  # A file that is loaded again defines a new class under a name that is taken.
            name = kind.__name__
            nnx.register_variable_name(name, kind, overwrite=True)
        if issubclass(kind, nnx.Param) and name != "params":
            trained.add(name)
    return trained


def set_mode(module: Any, train: bool) -> None:
    if train:
        module.train()
    else:
        module.eval()
    module.set_attributes(training=train, is_train=train, is_training=train, raise_if_not_found=False)


def rngs_of(bridge: Any) -> Any:
    """Fresh streams for a module that takes `rngs` when it is called."""
    return nnx.Rngs(**{"default": 0} | {name: bridge.make_rng(name) for name in bridge.scope.rngs})


def parts(module: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


def _stream_keys(module: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
