"""Tracing a function once, and replaying the trace without running its Python again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jbench.errors import JbenchError
from jbench.xla.constants import is_large, placed

_INLINE = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)  # A flag in JAX 0.10, and an enum since.


@jax.tree_util.register_pytree_node_class
class Traced:
    """A traced function. As a pytree its leaves are the arrays that it closed over, so a program can return it."""

    def __init__(self, jaxpr: Any, outputs: Any, constants: list[Any]) -> None:
        self.jaxpr, self.outputs, self.constants = jaxpr, outputs, constants

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)

    def with_constants(self, constants: Any) -> "Traced":
        return Traced(self.jaxpr, self.outputs, list(constants))

    def tree_flatten(self) -> tuple[list[Any], "Traced"]:
        return self.constants, self.with_constants([])

    @classmethod
    def tree_unflatten(cls, bare: "Traced", constants: Any) -> "Traced":
        return bare.with_constants(constants)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and other.jaxpr is self.jaxpr

    def __hash__(self) -> int:
        return id(self.jaxpr)


def trace(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Trace `function` on arguments of these shapes."""
    try:
        closed, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    except SystemExit as error:
        raise JbenchError(
            f"The code called sys.exit({error.code!r}) before anything was trained. Remove that call, or put it "
            'under if __name__ == "__main__".'
        ) from error
    traced = Traced(closed.jaxpr, outputs, list(closed.consts))
    if any(map(_hides_data, traced.jaxpr.eqns)):
        return trace(Traced(_inlining(traced.jaxpr), outputs, traced.constants), *arguments)
    return traced


class Jitted:
    """`jax.jit(function)`, with large arrays that it closes over passed in, and not compiled in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._staged: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self._staged_for(arguments)(*arguments)

    def compile(self, *arguments: Any) -> None:
        """Compile now, so that a first call with such arguments takes no longer than the others."""
        staged = self._staged_for(arguments)
        staged.func.lower(*staged.args, *arguments).compile()

    def _staged_for(self, arguments: tuple[Any, ...]) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        settings = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
        key = (structure, *((each.shape, each.dtype) for each in map(jax.typeof, leaves)), *settings)
        if key not in self._staged:
            self._staged[key] = _staged(trace(self._function, *arguments))
        return self._staged[key]


def _staged(traced: Traced) -> Callable[..., Any]:
    with jax.ensure_compile_time_eval():  # The arrays outlive any trace that is in progress.
        large = {i: array for i, array in enumerate(placed(traced.constants)) if is_large(array)}

    def replay(large: dict[int, Any], *arguments: Any) -> Any:
        return traced.with_constants(large.get(i, small) for i, small in enumerate(traced.constants))(*arguments)

    return partial(jax.jit(replay), large)


def _hides_data(eqn: Any) -> bool:
    """Whether it is a `jax.jit` that closes over a large array, which would be compiled into the program."""
    if eqn.primitive.name != "jit" or eqn.params.get("inline", _INLINE) is _INLINE:
        return False
    inner = eqn.params["jaxpr"]
    return any(map(is_large, inner.consts)) or any(map(_hides_data, inner.eqns))


def _inlining(jaxpr: Any) -> Any:
    eqns = [eqn.replace(params={**eqn.params, "inline": _INLINE}) if _hides_data(eqn) else eqn for eqn in jaxpr.eqns]
    return jaxpr.replace(eqns=eqns)
