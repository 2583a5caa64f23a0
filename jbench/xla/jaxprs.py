"""Questions about a traced program: what depends on what, and what it costs."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxprs_in_params

ELEMENTWISE = {
    "abs", "add", "add_any", "cos", "div", "erf", "exp", "expm1", "integer_pow", "log", "log1p", "logistic", "max",
    "min", "mul", "neg", "pow", "rsqrt", "sin", "sqrt", "square", "sub", "tanh",
}  # fmt: skip
# Leading terms, in units of rows x columns x the smaller of the two (Golub and Van Loan).
FACTORISATIONS = {
    "cholesky": 1 / 3, "lu": 2 / 3, "qr": 8 / 3, "geqrf": 4 / 3, "householder_product": 4 / 3, "eigh": 9, "svd": 21,
    "eig": 25, "schur": 25,
}  # fmt: skip

_FUSED_ATTENTION = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 4}


def equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """These equations, and all those nested in them."""
    for eqn in eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner.eqns)


def bind(eqn: Any, operands: Iterable[Any], **changed: Any) -> list[Any]:
    """An equation's results for these operands, with some parameters changed."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(results) if eqn.primitive.multiple_results else [results]


def downstream(jaxpr: Any, sources: Iterable[Any]) -> set[Any]:
    """The variables that may depend on `sources`."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        fed = [isinstance(var, Var) and var in reached for var in eqn.invars]
        if eqn.primitive.name == "jit":
            hits = depends(eqn.params["jaxpr"].jaxpr, fed)
            reached.update(var for var, hit in zip(eqn.outvars, hits, strict=True) if hit)
        elif any(fed):
            reached.update(eqn.outvars)
    return reached


def depends(jaxpr: Any, inputs: list[bool]) -> list[bool]:
    """For each output, whether it may depend on one of the marked inputs."""
    reached = downstream(jaxpr, (var for var, marked in zip(jaxpr.invars, inputs, strict=True) if marked))
    return [isinstance(var, Var) and var in reached for var in jaxpr.outvars]


def are_one_value(jaxpr: Any, first: Any, second: Any) -> bool:
    """Whether two variables come from the same inputs by the same steps."""
    originals: dict[Any, Any] = {}
    seen: dict[Hashable, Any] = {}

    def original(var: Any) -> Hashable:
        return originals.get(var, var) if isinstance(var, Var) else (var.aval, np.asarray(var.val).tobytes())

    for eqn in jaxpr.eqns:
        if not eqn.effects:
            earlier = seen.setdefault((eqn.primitive, *eqn.params.items(), *map(original, eqn.invars)), eqn)
            originals.update(zip(eqn.outvars, earlier.outvars, strict=True))
    return original(first) == original(second)


def calls_python(jaxpr: Any) -> bool:
    """Whether results depend on a host callback, whose code no hash of the program can see."""
    named = (eqn for eqn in equations(jaxpr.eqns) if "callback" in eqn.params or "callback" in eqn.primitive.name)
    return any(eqn.outvars for eqn in named)  # One that only prints has no results.


def largest_array(jaxpr: Any) -> int:
    """The elements of the largest array that the program makes."""
    return max((getattr(var.aval, "size", 0) for eqn in equations(jaxpr.eqns) for var in eqn.outvars), default=0)


def all_arrays(jaxpr: Any) -> int:
    """The elements of all arrays that it makes, in every step of a scan: the most that its gradient could keep."""
    total = 0
    for eqn in jaxpr.eqns:
        total += sum(getattr(var.aval, "size", 0) for var in eqn.outvars)
        total += sum(map(all_arrays, jaxprs_in_params(eqn.params))) * eqn.params.get("length", 1)
    return total


def repeats(times: int) -> AbstractContextManager[None]:
    """Tell `flops` how often the body of a `while` or `cond` that is traced in this block runs."""
    return jax.named_scope(f"repeats_{times}")


def flops(jaxpr: Any) -> float:
    """Floating-point operations. A scan counts once a step, a `cond` by its dearest branch, and a `while` once.

    `repeats` overrides the last two.
    """
    return sum(map(_flops, jaxpr.eqns))


def _flops(eqn: Any) -> float:
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_linear_solve":
        return flops(params["jaxprs"].solve.jaxpr)
    if inner := [flops(each) for each in jaxprs_in_params(params)]:
        told = re.search(r"repeats_(\d+)$", str(eqn.source_info.name_stack))
        times = int(told[1]) if told else params.get("length", 1)
        return times * (max(inner) if name == "cond" else sum(inner))
    if not eqn.outvars or not eqn.invars or not jnp.issubdtype(getattr(eqn.outvars[0].aval, "dtype", int), jnp.inexact):
        return 0
    first, result = eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "dot_general":
        return 2 * result.size * math.prod(first.shape[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        taps = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * result.size * taps / math.prod(params["lhs_dilation"])
    if name in _FUSED_ATTENTION:  # As many as the plain matmuls have, so that arms compare.
        return _FUSED_ATTENTION[name] * 2 * first.size * first.shape[-3]
    if name == "triangular_solve":
        return result.size * first.shape[-1]
    if name in FACTORISATIONS:
        return FACTORISATIONS[name] * first.size * min(first.shape[-2:])
    if name.startswith("reduce_"):
        return first.size
    return result.size if name in ELEMENTWISE else 0
