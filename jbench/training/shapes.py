"""The checks of shapes that keep a loss, a metric or a penalty from being silently wrong."""

from collections.abc import Callable
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jbench import losses
from jbench.errors import JbenchError
from jbench.models import CNN, MLP, Recurrent
from jbench.spec.track import Score, Track, count
from jbench.xla.jaxprs import downstream, equations
from jbench.xla.tracing import trace

# A prime that no other axis is likely to have, so that the axis of examples can be told from the rest.
_MARKED_ROWS = 7919


def check_prediction(track: Track, loss: Score, prediction: Any, target: Any) -> None:
    """Refuse a model whose output in training does not suit the targets or the loss."""
    if any(leaf.shape[:1] != (count(target),) for leaf in jax.tree.leaves(prediction)):
        shapes = jax.tree.map(jnp.shape, prediction)
        raise JbenchError(f"The model turned {count(target)} examples into the shape {shapes}. Keep one row each.")
    classifies = track.loss is losses.cross_entropy and isinstance(track.model, MLP | CNN | Recurrent)
    if classifies and (logits := jnp.shape(prediction)[-1]) < track.model.outputs:
        raise JbenchError(
            f"The model gives {logits} output(s), and the target has {track.model.outputs} classes. "
            "Give it one for each class: the track's model has that number as model.outputs."
        )
    check_function("loss", loss, prediction, target)


def check_function(role: str, function: Score, prediction: Any, target: Any) -> None:
    """Refuse a loss or metric that broadcasts the prediction against the target, or gives other than a value a row."""
    jax.eval_shape(function, prediction, target)  # Its own complaints should name the real shapes.
    _check_broadcasting(role, function, *jax.tree.map(_marked, (prediction, target)))


def check_penalty(penalty: Callable[[Any, Any], Any], params: Any, target: Any) -> None:
    """Refuse a `penalty(params, y)` that broadcasts predictions against targets, as (n,) against (n, 1)."""
    n, weights = count(target), len(jax.tree.leaves(params))
    if n == 1 or not any(y.size == n and jnp.issubdtype(y.dtype, jnp.floating) for y in jax.tree.leaves(target)):
        return
    jaxpr = trace(penalty, params, target).jaxpr
    learned, given = downstream(jaxpr, jaxpr.invars[:weights]), downstream(jaxpr, jaxpr.invars[weights:])
    for eqn in jaxpr.eqns:
        if eqn.primitive.name != "dot_general" and [var.aval.shape for var in eqn.outvars] == [(n, n)]:
            thin = {var for var in eqn.invars if isinstance(var, Var) and getattr(var.aval, "size", 0) == n}
            if thin & (learned - given) and thin & (given - learned):
                raise JbenchError(
                    "The penalty broadcasts n predictions against n targets into the shape (n, n). Give them the same "
                    "shape or, if all pairs are meant, spell that out with jnp.broadcast_to."
                )


def _marked(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_MARKED_ROWS, *leaf.shape[1:]), leaf.dtype)


def _check_broadcasting(role: str, function: Score, prediction: Any, target: Any) -> None:
    def show(shape: Any) -> str:
        return str(shape).replace(str(_MARKED_ROWS), "n")

    traced = trace(function, prediction, target)
    jaxpr, values, outputs = traced.jaxpr, traced.outputs, len(jax.tree.leaves(prediction))
    mixed = downstream(jaxpr, jaxpr.invars[:outputs]) & downstream(jaxpr, jaxpr.invars[outputs:])
    mixing = equations(eqn for eqn in jaxpr.eqns if mixed.intersection(eqn.outvars))
    made = {var.aval.shape for eqn in mixing for var in eqn.outvars}
    meant = {leaf.shape for leaf in jax.tree.leaves(prediction)} & {leaf.shape for leaf in jax.tree.leaves(target)}
    for p, y in product(jax.tree.leaves(prediction), jax.tree.leaves(target)):
        if not all(a == b or 1 in (a, b) for a, b in zip(p.shape[::-1], y.shape[::-1], strict=False)):
            continue
        joint = np.broadcast_shapes(p.shape, y.shape)
        labels = joint == p.shape and not jnp.issubdtype(y.dtype, jnp.floating)
        if joint in made - meant and not labels:
            raise JbenchError(
                f"The {role} broadcasts a prediction of the shape {show(p.shape)} against a target of the shape "
                f"{show(y.shape)}. Give them the same shape, or use one of jbench.losses."
            )
    shape = show(jax.tree.map(jnp.shape, values))
    if isinstance(values, tuple) and len(values) == 2:
        values_shape, weights_shape = (getattr(each, "shape", ()) for each in values)
        if values_shape != weights_shape or values_shape[:1] != (_MARKED_ROWS,):
            raise JbenchError(f"The {role}'s values and weights need one shape, (n, ...), and have {shape}.")
    elif getattr(values, "shape", None) != (_MARKED_ROWS,):
        raise JbenchError(f"The {role} must return one value an example, the shape (n,), and returned {shape}.")
