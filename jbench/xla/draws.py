"""A rewrite for accelerators: random arrays of one shape are drawn together. It changes them only by rounding.

Their compiler unrolls the generator anew for each draw. For a deep model's first weights, that takes as long as
compiling its training.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jbench.xla.jaxprs import bind

_SAMPLERS = {"_normal", "_uniform", "_truncated_normal"}
_FEWEST = 4


def drawing_together(function: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = evaluate(closed.jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def evaluate(jaxpr: Any, constants: Sequence[Any], *arguments: Any) -> list[Any]:
    """`eval_jaxpr`, with each group of like draws under one `vmap`."""
    groups = _in_groups(jaxpr)
    if jaxpr.effects or len(groups) == len(jaxpr.eqns):  # Effects must keep their order.
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(var: Any) -> Any:
        return values[var] if isinstance(var, Var) else var.val

    for first, *others in groups:
        if not others:
            values.update(zip(first.outvars, bind(first, list(map(read, first.invars))), strict=True))
            continue
        alike = zip(*(eqn.invars for eqn in (first, *others)), strict=True)
        (drawn,) = jax.vmap(partial(bind, first))([jnp.stack(list(map(read, each))) for each in alike])
        if jnp.issubdtype(drawn.dtype, jnp.floating):  # Or XLA would copy the generator into each slice.
            drawn = lax.optimization_barrier(drawn)
        values.update((eqn.outvars[0], drawn[row]) for row, eqn in enumerate((first, *others)))
    return list(map(read, jaxpr.outvars))


def _in_groups(jaxpr: Any) -> list[list[Any]]:
    """The equations in an order that works, with like draws that do not depend on each other side by side."""
    depths: dict[Any, int] = defaultdict(int)  # The most draws on any way to a variable.
    groups: dict[tuple[int, bool, Hashable], list[Any]] = defaultdict(list)
    for position, eqn in enumerate(jaxpr.eqns):
        kind = _kind_of_draw(eqn)
        depth = max((depths[var] for var in eqn.invars if isinstance(var, Var)), default=0) + bool(kind)
        depths.update(dict.fromkeys(eqn.outvars, depth))
        groups[depth, not kind, kind or position].append(eqn)
    in_order = [groups[key] for key in sorted(groups, key=lambda key: key[:2])]
    return [part for group in in_order for part in ([group] if len(group) >= _FEWEST else ([eqn] for eqn in group))]


def _kind_of_draw(eqn: Any) -> Hashable:
    name = eqn.primitive.name
    is_draw = name == "random_fold_in" or (name == "jit" and eqn.params["name"] in _SAMPLERS)
    # Other generators give other values under a vmap.
    if not (is_draw and eqn.invars and str(eqn.invars[0].aval.dtype) == "key<fry>" and len(eqn.outvars) == 1):
        return None
    return name, id(eqn.params.get("jaxpr")), *(var.aval for var in eqn.invars)
