"""Mixed precision for any forward pass, by replaying its trace with other types.

- A matmul or a convolution takes and gives bfloat16, unless it asks for a precision above the default.
- What is done to its result element by element stays in bfloat16, with a bias or a gain too.
- Whatever leads to a sum, as in a norm or a softmax, is in float32. So is a sum with a float32 array of the same size,
  such as a residual stream or a recurrent state, and every operation that is not named here.

Weights enter and results leave in the types that they had, so gradients arrive in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from jbench.xla.jaxprs import ELEMENTWISE, bind

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_SUMS = {"reduce_sum", "reduce_window_sum", "cumsum"}
_MOVES = {
    "broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "select_n", "slice", "split", "squeeze",
    "transpose",
}  # fmt: skip
# These must keep their own derivatives, as ReLU does. So they run in float32, and only their result is rounded.
_SEALED = {"custom_jvp_call", "custom_vjp_call"}
_WITH_BODIES = {"scan", "while", "cond", "remat2"}


def is_mixed() -> bool:
    """Whether a model that is traced now should run in mixed precision."""
    return bool(jax.config.values["jax_default_matmul_precision"] == "bfloat16")


def in_bfloat16(function: Callable[[], Any]) -> Any:
    """The result of `function()`, computed in mixed precision."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _with_same_types(closed.jaxpr, closed.consts, ()))


def _with_same_types(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    results = _replay(jaxpr, constants, arguments, [False] * len(jaxpr.outvars))
    return list(map(_as_traced, results, jaxpr.outvars))


def _replay(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any], is_summed: list[bool]) -> list[Any]:
    """The jaxpr's outputs, of which some have become bfloat16. `is_summed` marks those that lead to a sum."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
    summed = _leading_to_sums(jaxpr, is_summed)

    def read(var: Any) -> Any:
        return values[var] if isinstance(var, Var) else var.val

    for eqn in jaxpr.eqns:
        operands, marks = list(map(read, eqn.invars)), [var in summed for var in eqn.outvars]
        if eqn.primitive.name == "jit":
            results = _replay(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, operands, marks)
        else:
            results = _apply(eqn, operands, is_summed=any(marks))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _leading_to_sums(jaxpr: Any, is_summed: list[bool]) -> set[Any]:
    """The variables from which a sum is reached with no matmul in between."""
    found = {var for var, marked in zip(jaxpr.outvars, is_summed, strict=True) if marked and isinstance(var, Var)}
    for eqn in reversed(jaxpr.eqns):
        name, marks, operands = eqn.primitive.name, [var in found for var in eqn.outvars], eqn.invars
        if name == "jit":
            inner = eqn.params["jaxpr"].jaxpr
            inside = _leading_to_sums(inner, marks)
            operands = [var for var, own in zip(eqn.invars, inner.invars, strict=True) if own in inside]
        elif name in _PRODUCTS or not (name in _SUMS or any(marks)):
            continue
        found.update(var for var in operands if isinstance(var, Var))
    return found


def _apply(eqn: Any, operands: list[Any], is_summed: bool) -> list[Any]:
    name = eqn.primitive.name
    floats = [(var, value) for var, value in zip(eqn.invars, operands, strict=True) if var.aval.dtype == np.float32]
    if name in _PRODUCTS and floats and _may_round(eqn):
        return bind(eqn, map(_rounded, operands), preferred_element_type=jnp.dtype(jnp.bfloat16))

    follows = not is_summed and (name in ELEMENTWISE or name in _MOVES or name in _SEALED)
    narrow = [jnp.size(value) for var, value in floats if follows and _is_rounded(value, var)]
    wide = [jnp.size(value) for var, value in floats if isinstance(var, Var) and not _is_rounded(value, var)]
    if narrow and not wide and name not in _SEALED:
        return bind(eqn, map(_rounded, operands))
    bodies = {key: _mixed_body(value) for key, value in eqn.params.items() if name in _WITH_BODIES}
    results = bind(eqn, map(_as_traced, operands, eqn.invars), **bodies)
    return list(map(_rounded, results)) if max(narrow, default=0) > max(wide, default=0) else results


def _may_round(eqn: Any) -> bool:
    is_real = all(var.aval.dtype in (np.float32, jnp.bfloat16) for var in (*eqn.invars, *eqn.outvars))
    return is_real and eqn.params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)


def _mixed_body(param: Any) -> Any:
    """A loop's or a branch's jaxprs in mixed precision, between the same types. Any other parameter as it is."""
    if isinstance(param, tuple) and param and all(isinstance(each, ClosedJaxpr) for each in param):
        return tuple(map(_mixed_body, param))
    if not isinstance(param, ClosedJaxpr | Jaxpr):
        return param
    jaxpr, constants = (param.jaxpr, param.consts) if isinstance(param, ClosedJaxpr) else (param, [])
    # A body may have no constants, and the `jit` holds any that there are.
    body = jax.jit(lambda *arguments: _with_same_types(jaxpr, constants, arguments))
    closed = jax.make_jaxpr(body)(*(var.aval for var in jaxpr.invars))
    return closed if isinstance(param, ClosedJaxpr) else closed.jaxpr


def _is_rounded(value: Any, var: Any) -> bool:
    return bool(var.aval.dtype == np.float32 and jax.typeof(value).dtype == jnp.bfloat16)


def _rounded(value: Any) -> Any:
    return lax.convert_element_type(value, jnp.bfloat16) if jax.typeof(value).dtype == np.float32 else value


def _as_traced(value: Any, var: Any) -> Any:
    return lax.convert_element_type(value, np.float32) if _is_rounded(value, var) else value
