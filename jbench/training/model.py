"""The training loop's one contract with a model."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbench.errors import JbenchError

# What the loop carries: the trained weights under "params", and the model's state under other names.
Variables = dict[str, Any]
_UNTRAINED = "untrained"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A value that JAX's transforms hand on untraced."""

    value: Any


@dataclass(frozen=True, eq=False)
class Model:
    """Any model as two pure functions. A `Track` and a `Recipe` take one wherever they take a flax module.

    Attributes:
        init: `init(key, x)` gives the variables, as any pytree, for a batch like `x`. Its floating-point arrays are
            trained. Its other leaves, such as indices or an Equinox module's activation, stay as they are.
        apply: `apply(variables, x, key, train)` gives the prediction for a batch. `key` is new at each step, and
            `train` is a Python bool.
        stateful: Whether the model has state, such as running statistics. The variables are then a pair
            `(weights, state)`, and `apply` gives `(prediction, new_state)`. The state is carried from step to step,
            and is not trained.

    Examples:
        >>> import jax, jbench as jb
        >>> model = jb.Model(
        ...     init=lambda key, x: {"w": jax.random.normal(key, (x.shape[1], 1))},
        ...     apply=lambda variables, x, key, train: x @ variables["w"],
        ... )
    """

    init: Callable[[Array, Any], Any]
    apply: Callable[[Any, Any, Array, bool], Any]
    _: KW_ONLY
    stateful: bool = False

    def start(self, key: Array, x: Any, penalty: Callable[["Model", Variables], Any] | None = None) -> Variables:
        """The first variables, as the loop carries them. Only a flax module can have weights for its `penalty`."""
        weights, variables = self.init(key, x), {}
        if self.stateful:
            weights, variables["state"] = _pair(weights, "init returns (weights, state)")
        variables["params"] = jax.tree.map(lambda leaf: leaf if _is_trained(leaf) else None, weights)
        if not all(map(_is_trained, jax.tree.leaves(weights))):
            variables[_UNTRAINED] = jax.tree.map(_untrained, weights)
        return variables

    def call(self, variables: Variables, key: Array, train: bool, x: Any) -> tuple[Any, Variables]:
        """The prediction, and the state that this pass wrote."""
        result = self.apply(self.unpack(variables), x, key, train)
        if not self.stateful:
            return result, {}
        prediction, state = _pair(result, "apply returns (prediction, state)")
        return prediction, {"state": state}

    def unpack(self, variables: Variables) -> Any:
        """One run's variables, such as `fit.variables`, in the form that `init` gave and `apply` takes."""
        weights = variables["params"]
        if _UNTRAINED in variables:
            weights = jax.tree.map(_either, weights, variables[_UNTRAINED], is_leaf=lambda node: node is None)
        return (weights, variables["state"]) if self.stateful else weights

    def member(self, variables: Variables, key: Array, train: bool, name: str) -> Any:
        """What `net.NAME` gives a penalty or a probe, such as a layer of an Equinox module."""
        unpacked = self.unpack(variables)
        return getattr(unpacked[0] if self.stateful else unpacked, name)


def _is_trained(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _untrained(leaf: Any) -> Any:
    if _is_trained(leaf):
        return None
    return leaf if hasattr(leaf, "dtype") else Static(leaf)


def _either(trained: Any, untrained: Any) -> Any:
    if trained is not None:
        return trained
    return untrained.value if isinstance(untrained, Static) else untrained


def _pair(result: Any, rule: str) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise JbenchError(f"A stateful model's {rule}, and this one gave {type(result).__name__}.")
    return result
