"""Any flax module, behind one calling convention."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax.core import DenyList
from jax import Array

from jbench.errors import JbenchError

Variables = dict[str, Any]
# The names under which modules ask whether they are training, each with its value while they are.
_MODE_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def initialise(model: Any, key: Array, x: Any) -> Variables:
    """The model's weights and state. Sown values are left out, since they belong to one call."""
    if not isinstance(model, nn.Module):
        raise JbenchError(
            f"A model is a flax.linen module, not {type(model).__name__}. "
            "For NNX, pass flax.nnx.bridge.to_linen(TheClass, *arguments), so that each seed draws its own weights."
        )
    variables = _in_mode(model, False, lambda module, flags: module.init(_streams(key), x, **flags))
    if not jax.tree.leaves(variables.get("params")):
        raise JbenchError(f"{type(model).__name__} has no parameters to train.")
    return {name: tree for name, tree in variables.items() if name == "params" or not _sown(name, tree)}


class Net:
    """A model bound to its weights. Call it like the module; other attributes are the bound module's."""

    def __init__(self, model: Any, variables: Variables, key: Array, train: bool = False) -> None:
        self.module, self.variables, self.key, self._train = model, variables, key, train
        self._last: tuple[Any, Any, Variables] | None = None

    @property
    def params(self) -> Any:
        return self.variables["params"]

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self._last is not None and self._last[0] is x and not args and not kwargs:
            return self._last[1]
        return self._apply(x, *args, **kwargs)[0]

    def sown(self, x: Any) -> Variables:
        """What the modules `sow` on this input, by collection."""
        written = self._last[2] if self._last is not None and self._last[0] is x else self._apply(x)[1]
        return {name: tree for name, tree in written.items() if name not in self.variables}

    def intermediates(self, x: Any) -> Variables:
        """The output of every linen submodule on this input, by its path, beside the sown intermediates."""
        return self._apply(x, capture_intermediates=True)[1]["intermediates"]

    def with_params(self, params: Any) -> "Net":
        return Net(self.module, {**self.variables, "params": params}, self.key, self._train)

    def with_module(self, **fields: Any) -> "Net":
        """The same weights in a clone of the module with these fields changed, as for an ablation."""
        return Net(self.module.clone(**fields), self.variables, self.key, self._train)

    def advance(self, x: Any) -> tuple[Any, Variables]:
        """The prediction and the state after it. A penalty that calls the net on this `x` reuses the pass."""
        prediction, written = self._apply(x)
        self._last = (x, prediction, written)
        return prediction, {name: written.get(name, tree) for name, tree in self.variables.items() if name != "params"}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.module.bind(self.variables, rngs=_streams(self.key)), name)

    def _apply(self, x: Any, *args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        def apply(module: Any, flags: dict[str, bool]) -> Any:
            options = kwargs if "method" in kwargs else flags | kwargs
            return module.apply(
                self.variables, x, *args, rngs=_streams(self.key), mutable=DenyList("params"), **options
            )

        return _in_mode(self.module, self._train, apply)


def _streams(key: Array) -> dict[str, Array]:
    """Linen falls back on `params` for any other stream, and NNX on `default`."""
    return {"params": key, "dropout": jax.random.fold_in(key, 1), "default": jax.random.fold_in(key, 2)}


def _sown(collection: str, tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, Mapping))
    return collection in ("intermediates", "losses") or any(type(leaf) is tuple for leaf in leaves)


def _flags(names: Iterable[str], train: bool) -> dict[str, bool]:
    return {name: _MODE_FLAGS[name] == train for name in names if name in _MODE_FLAGS}


def _in_mode(model: Any, train: bool, use: Callable[[Any, dict[str, bool]], Any]) -> Any:
    """`use(module, keywords)` in training or evaluation mode, be the mode an argument, a field or NNX's switch."""
    flags = _flags(inspect.signature(vars(model).get("nnx_class", type(model)).__call__).parameters, train)
    if not flags and (fields := _flags((field.name for field in dataclasses.fields(model)), train)):
        model = model.clone(**fields)
    with nn.intercept_methods(partial(_switch_nnx, train)):
        return use(model, flags)


def _switch_nnx(train: bool, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        (module.train if train else module.eval)()
        return module(*args, **kwargs)

    if context.method_name == "__call__" and "nnx_class" in vars(context.module):
        kwargs = {"nnx_method": call, **kwargs}
    return method(*args, **kwargs)
