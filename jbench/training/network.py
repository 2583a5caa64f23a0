"""A model bound to its weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jbench.errors import JbenchError
from jbench.training.linen.adapter import FlaxModel, without
from jbench.training.model import Model, Variables
from jbench.training.optimizers import widened_to
from jbench.xla.autocast import in_bfloat16, is_mixed


def as_model(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, nn.Module):
        return FlaxModel(model)
    raise JbenchError(
        f"A model is a flax.linen module or a jbench.Model(init, apply), not {type(model).__name__}. "
        "For NNX, pass flax.nnx.bridge.to_linen(TheClass, *arguments), so that each seed draws its own weights."
    )


def initialise(model: Any, key: Array, x: Any, penalty: Callable[["Net"], Any] | None = None) -> Variables:
    """The first weights and state, for a batch like `x`. The `penalty` may call submodules that nothing else does."""

    def call_penalty(making: Model, variables: Variables) -> Any:
        return penalty and penalty(Net(making, variables, key, train=True))

    variables = as_model(model).start(key, x, call_penalty if penalty else None)
    if not jax.tree.leaves(variables.get("params")):
        raise JbenchError(f"{type(model).__name__} has no parameters to train.")
    state = _state(variables)
    if all(jnp.result_type(each) == jnp.result_type(float) for each in jax.tree.leaves(state)):
        return variables
    # A plain loop lets the state's types widen in the first step, and a scan does not.
    after = jax.eval_shape(lambda: Net(model, variables, key, train=True).advance(x)[1])
    return {**variables, **jax.tree.map(widened_to, state, after)}


class Net:
    """A model bound to its weights, as penalties and probes are given it.

    Call it like the module. Any other attribute is the bound module's, so `net.encoder(x)` runs a submodule.

    Args:
        model: A linen module, or a `Model`.
        variables: Its variables, by collection.
        key: The key for its random streams. In training it is new at each step.
        train: Whether the module is told that it is training.

    Examples:
        >>> import jax, jax.numpy as jnp, jbench as jb
        >>> model, key, x = jb.models.MLP(outputs=2), jax.random.key(0), jnp.ones((5, 3))
        >>> jb.Net(model, model.init(key, x), key)(x).shape
        (5, 2)
    """

    def __init__(self, model: Any, variables: Variables, key: Array, train: bool = False) -> None:
        self._model, self.variables, self.key, self._train = as_model(model), variables, key, train
        self.module = getattr(self._model, "module", model)
        self._last: tuple[Any, Any, Variables] | None = None

    @property
    def params(self) -> Any:
        """The weights that are trained."""
        return self.variables["params"]

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self._last is not None and self._last[0] is x and not args and not kwargs:
            return self._last[1]
        return self._apply(x, *args, **kwargs)[0]

    def sown(self, x: Any) -> Variables:
        """What the modules `sow` on this input, by collection."""
        written = self._last[2] if self._last is not None and self._last[0] is x else self._apply(x)[1]
        return without(written, self.variables)

    def intermediates(self, x: Any) -> Variables:
        """The output of every linen submodule on this input, by its path, beside the sown intermediates."""
        return self._apply(x, capture_intermediates=True)[1]["intermediates"]

    def with_params(self, params: Any) -> "Net":
        """The same model and state with other weights."""
        return Net(self.module, {**self.variables, "params": params}, self.key, self._train)

    def with_module(self, **fields: Any) -> "Net":
        """The same weights in a clone of the module with these fields changed, as for an ablation."""
        return Net(self.module.clone(**fields), self.variables, self.key, self._train)

    def advance(self, x: Any) -> tuple[Any, Variables]:
        """The prediction and the state after it. A penalty that calls the net on this `x` reuses the pass."""
        prediction, written = self._apply(x)
        self._last = (x, prediction, written)
        return prediction, _updated(_state(self.variables), written)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._model.member(self.variables, self.key, self._train, name)

    def _apply(self, *args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        forward = partial(self._model.call, self.variables, self.key, self._train, *args, **kwargs)
        if not is_mixed():
            return forward()
        prediction, written = in_bfloat16(forward)
        return jax.tree.map(_for_a_loss, prediction), written


def _for_a_loss(prediction: Array) -> Array:
    """A model may have chosen bfloat16 by itself, and a loss is still computed in float32."""
    return prediction.astype(jnp.float32) if jnp.result_type(prediction) == jnp.bfloat16 else prediction


def _state(variables: Variables) -> Variables:
    return {name: tree for name, tree in variables.items() if name != "params"}


def _updated(tree: Any, written: Any) -> Any:
    """The tree with the values that were written to it, and without what was sown beside them."""
    if not isinstance(tree, Mapping):
        return written
    entries = {name: _updated(branch, written[name]) if name in written else branch for name, branch in tree.items()}
    return type(tree)(entries)  # type: ignore[call-arg]
