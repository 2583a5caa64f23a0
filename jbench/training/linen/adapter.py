"""A flax module as a `Model`."""

import contextlib
import inspect
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax.core import DenyList
from flax.errors import JaxTransformError, ScopeCollectionNotFound, ScopeVariableNotFoundError
from jax import Array

from jbench.training.linen.calling import Call, streams
from jbench.training.model import Model, Variables

# Collections that belong to one call, however they are written.
_NEVER_CARRIED = ("intermediates", "losses", "perturbations")


class FlaxModel(Model):
    """Its variables are flax's collections. `params` has all that is trained, with what only training uses.

    `bound` stands in for the module where a penalty calls its submodules, and may make their weights.
    """

    def __init__(self, module: nn.Module, bound: Any = None) -> None:
        super().__init__(self.start, lambda variables, x, key, train: self.call(variables, key, train, x)[0])
        self.module: Any = module
        self._bound = bound

    def start(self, key: Array, x: Any, penalty: Callable[[Model, Variables], Any] | None = None) -> Variables:
        variables = _made_in_both_modes(self.module, key, x)
        if penalty is None or type(self.module).setup is nn.Module.setup or "params" not in variables:
            return variables
        bound = self.module.bind(variables, rngs=streams(key), mutable=["params"])
        # No weights can be made under a penalty's own `jax.grad` or `jax.vmap`. Training names any that are missing.
        with contextlib.suppress(JaxTransformError):
            penalty(FlaxModel(self.module, bound), variables)
        return _merged(variables, {"params": bound.variables["params"]})

    def call(self, variables: Variables, key: Array, train: bool, *args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        # `nn.jit` reuses a trace unless this filter differs, and does not see what an interceptor passes.
        mutable = DenyList(("params", f"train={train}"))

        def apply(module: Any, rngs: dict[str, Array]) -> Any:
            return module.apply(variables, *args, mutable=mutable, **{"rngs": rngs, **kwargs})

        call = Call(key, train, state=variables.keys() - {"params"})
        prediction, written = call.run(self.module, apply)
        return prediction, {name: tree for name, tree in written.items() if name not in call.trained}

    def member(self, variables: Variables, key: Array, train: bool, name: str) -> Any:
        if "nnx_class" in vars(self.module) and inspect.isfunction(getattr(self.module.nnx_class, name, None)):
            return lambda *args, **kwargs: self.call(variables, key, train, *args, nnx_method=name, **kwargs)[0]
        return getattr(self.module.bind(variables, rngs=streams(key)) if self._bound is None else self._bound, name)


def _made_in_both_modes(model: Any, key: Array, x: Any) -> Variables:
    evaluation = Call(key, train=False)
    try:
        variables = _made_by(evaluation, model, x)
    except (ScopeCollectionNotFound, ScopeVariableNotFoundError):  # It evaluates with what training has made.
        return _made_by(Call(key, train=True), model, x)
    if not evaluation.depends_on_mode:
        return variables
    in_training = _made_by(Call(key, train=True), model, x)
    if without(in_training.get("params", {}), variables.get("params", {})):
        # A module's weights are drawn in turn, so two passes could give one key to two of them.
        variables["params"] = _merged(in_training["params"], variables.get("params", {}))
    return _merged(variables, in_training)


def _made_by(call: Call, model: Any, x: Any) -> Variables:
    """The variables that one pass makes, without those that it sows, and with all trained ones in `params`."""
    mutable = DenyList(("intermediates", uuid.uuid4().hex))  # A trace that `nn.jit` reused would hide what it sows.
    made = call.run(model, lambda module, rngs: module.init(rngs, x, mutable=mutable))
    variables = {name: tree for name, tree in made.items() if name not in _NEVER_CARRIED}
    for path in call.sown:
        variables = without(variables, _nested(path))
    for name in sorted(call.trained):
        variables["params"] = _merged(variables.get("params", {}), variables.pop(name, {}))
    return variables


def _nested(path: tuple[str, ...]) -> Variables:
    return {path[0]: _nested(path[1:]) if path[1:] else None}


def _merged(tree: Mapping[str, Any], more: Mapping[str, Any]) -> Variables:
    """The tree, with those entries of `more` that it lacks."""
    merged = dict(tree)
    for name, branch in more.items():
        if name not in tree:
            merged[name] = branch
        elif isinstance(branch, Mapping) and without(branch, tree[name]):
            merged[name] = _merged(tree[name], branch)
    return merged


def without(tree: Mapping[str, Any], other: Mapping[str, Any]) -> Variables:
    """The entries of the tree that `other` lacks."""
    left = {}
    for name, branch in tree.items():
        if name not in other:
            left[name] = branch
        elif (
            isinstance(branch, Mapping) and isinstance(other[name], Mapping) and (rest := without(branch, other[name]))
        ):
            left[name] = rest
    return left
