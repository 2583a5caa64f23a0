"""Rewrites that keep any program clear of traps, most of them in XLA's CPU back end.

- Inside a loop, a convolution is fast only in the layout NHWC, and a gradient's convolutions are not in it.
  Grouped ones, which is what `vmap` makes, are slow in any layout.
- A matmul is fast only as [m, k] @ [k, n], and the gradient of a layer's weights sums over the leading axes of both.
- A batched LAPACK call waits for the thread pool that it is running on, which deadlocks on few cores.

They work on the traced program, so they cover linen, NNX and plain `lax` alike, and derivatives of any order.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr

from jbench.xla import draws
from jbench.xla.jaxprs import FACTORISATIONS

_LAPACK = {*FACTORISATIONS, "triangular_solve"}
_THIN_PATCH = 27
_FEW_TAPS = 9
_LARGE_SUM = 2**16
_LONG_CONTRACTION = 512
Rule = Callable[[Any], Callable[..., Any] | None]


def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with fast convolutions, sums and weight gradients, and one matrix a LAPACK call."""
    return partial(_rewritten, function, _fast_and_safe, True)


def where_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`for_cpu(function)` where it is compiled for a CPU, and `drawing_together(function)` on any other."""
    return partial(_rewritten, function, _fast_and_safe, False)


def unbatchable_lapack(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with a CPU's LAPACK calls serial under a later `vmap`. They lose reverse-mode derivatives."""
    return partial(_rewritten, function, _serial_lapack, False)


def with_finite_roots(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose square roots have the slope 0 at 0. Through Adam, a weight with no gradient would give NaN.

    Adam's own `eps_root` would do that too, but even the smallest changes a long run's score now and then.
    """
    return partial(_rewritten, function, lambda eqn: _root if eqn.primitive.name == "sqrt" else None, True)


@jax.custom_jvp
def _root(x: Array) -> Array:
    return lax.sqrt(x)


_root.defjvps(lambda tangent, root, x: tangent * jnp.where(x == 0, 0, 0.5 / jnp.where(x == 0, 1, root)))


def _rewritten(function: Callable[..., Any], rule: Rule, is_for_all: bool, *args: Any) -> Any:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxprs = closed.jaxpr, _rewrite(closed.jaxpr, rule)
    fast = partial(jax.core.eval_jaxpr, jaxprs[1], closed.consts, *jax.tree.leaves(args))
    plain = partial(draws.evaluate, jaxprs[0], closed.consts, *jax.tree.leaves(args))
    outputs = fast() if is_for_all or jaxprs[0] is jaxprs[1] else lax.platform_dependent(cpu=fast, default=plain)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _serial_lapack(eqn: Any) -> Callable[..., Any] | None:
    return sequential_vmap(_call(eqn)) if eqn.primitive.name in _LAPACK else None


def _rewrite(node: Any, rule: Rule) -> Any:
    """A jaxpr, or any parameter of an equation, with the rule applied. What is unchanged keeps its identity."""
    if isinstance(node, Jaxpr):
        eqns = [_rewrite_equation(eqn, rule) for eqn in node.eqns]
        return node if _same(eqns, node.eqns) else node.replace(eqns=eqns)
    if isinstance(node, ClosedJaxpr):
        inner = _rewrite(node.jaxpr, rule)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    if isinstance(node, tuple):
        items = [_rewrite(item, rule) for item in node]
        return node if _same(items, node) else getattr(node, "_make", tuple)(items)
    return node


def _rewrite_equation(eqn: Any, rule: Rule) -> Any:
    if replacement := rule(eqn):
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*shapes).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)
    params = {name: _rewrite(value, rule) for name, value in eqn.params.items()}
    return eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _call(eqn: Any) -> Callable[..., Any]:
    return lambda *operands: eqn.primitive.bind(*operands, **eqn.params)


def _fast_and_safe(eqn: Any) -> Callable[..., Any] | None:
    if eqn.primitive.name == "conv_general_dilated":
        return partial(_convolve, eqn.params)
    if eqn.primitive.name == "reduce_sum" and _is_bias_gradient(eqn.invars[0].aval, eqn.params["axes"]):
        return lambda array: jnp.ones(array.size // array.shape[-1], array.dtype) @ lax.collapse(array, 0, -1)
    if eqn.primitive.name == "reduce_sum" and _is_row_sum(eqn.invars[0].aval, eqn.params["axes"]):
        return _row_sum
    if eqn.primitive.name == "dot_general" and _is_weight_gradient(eqn):
        return partial(_weight_gradient, eqn.params)
    if eqn.primitive.name in _LAPACK and eqn.invars[0].aval.ndim > 2:
        return partial(_one_at_a_time, _call(eqn), eqn.invars[0].aval.ndim - 2)
    return None


def _is_bias_gradient(array: Any, axes: tuple[int, ...]) -> bool:
    """Whether a large sum keeps the channels alone. As a matmul, it is three times faster."""
    leading = array.ndim > 2 and tuple(axes) == tuple(range(array.ndim - 1))
    return leading and array.dtype == np.float32 and array.size >= _LARGE_SUM


def _is_row_sum(array: Any, axes: tuple[int, ...]) -> bool:
    """Whether a large sum runs along the last axis, as in a layer norm or a softmax."""
    along_rows = array.ndim > 2 and tuple(axes) == (array.ndim - 1,) and array.shape[-1] >= 16
    return along_rows and array.dtype == np.float32 and array.size >= _LARGE_SUM // 2


def _row_sum(array: Array) -> Array:
    ones = lax.optimization_barrier(jnp.ones(array.shape[-1], array.dtype))
    return (lax.collapse(array, 0, -1) @ ones).reshape(array.shape[:-1])


def _is_weight_gradient(eqn: Any) -> bool:
    """Whether a matmul sums over long leading axes of both operands."""
    (left_axes, right_axes), (batch_axes, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    summed = len(left_axes)
    if batch_axes or not tuple(left_axes) == tuple(right_axes) == tuple(range(summed)):
        return False
    both_matrices = min(left.ndim, right.ndim) > summed and left.dtype == right.dtype == np.float32
    return both_matrices and math.prod(left.shape[:summed]) >= _LONG_CONTRACTION


def _weight_gradient(params: dict[str, Any], left: Array, right: Array) -> Array:
    """The same product, with only the narrower operand transposed."""
    summed = len(params["dimension_numbers"][0][0])
    shape = (*left.shape[summed:], *right.shape[summed:])
    left, right = (array.reshape(math.prod(array.shape[:summed]), -1) for array in (left, right))
    exactness = {name: params[name] for name in ("precision", "preferred_element_type")}
    keep = lax.optimization_barrier  # Without it XLA folds each transposition back into the matmul.

    def transposed_product(narrow: Array, wide: Array) -> Array:
        return keep(jnp.dot(keep(keep(narrow).T), wide, **exactness))

    if left.shape[1] <= right.shape[1]:
        return transposed_product(left, right).reshape(shape)
    return transposed_product(right, left).T.reshape(shape)


def _one_at_a_time(call: Callable[..., Any], batch_axes: int, *operands: Array) -> Any:
    if not batch_axes:
        return call(*operands)
    return lax.map(lambda each: _one_at_a_time(call, batch_axes - 1, *each), operands)


def _convolve(params: dict[str, Any], image: Array, kernel: Array) -> Array:
    """The same convolution, as ungrouped ones with the channels last."""
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    image = image.transpose(image_axes[0], *image_axes[2:], image_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    spatial = "XYZUVW"[: image.ndim - 2]
    plain: Any = partial(
        lax.conv_general_dilated,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        **{name: params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")},
        **{name: params[name] for name in ("precision", "preferred_element_type")},
    )
    if math.prod(kernel.shape[:-1]) <= _THIN_PATCH and set(params["lhs_dilation"] + params["rhs_dilation"]) == {1}:
        plain = partial(_by_patches, params)
    elif _is_fully_padded(params, kernel.shape[:-2]):
        plain = partial(_by_spreading, params)
    groups = params["feature_group_count"] * params["batch_group_count"]
    if groups == 1:
        out = plain(image, kernel)
    else:
        images = _grouped(image, 0 if params["batch_group_count"] > 1 else image.ndim - 1, groups)
        outs = lax.map(lambda pair: plain(*pair), (images, _grouped(kernel, kernel.ndim - 1, groups)))
        out = lax.collapse(jnp.moveaxis(outs, 0, -2), -2)
    return jnp.moveaxis(out, range(out.ndim), (out_axes[0], *out_axes[2:], out_axes[1]))


def _by_patches(params: dict[str, Any], image: Array, kernel: Array) -> Array:
    """A convolution as one matmul, which is four times faster where the input has few channels."""
    margins: Any = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    padded = lax.pad(image, jnp.zeros((), image.dtype), margins)
    taps, strides = kernel.shape[:-2], params["window_strides"]
    reach = [max(0, size - tap + 1) for size, tap in zip(padded.shape[1:-1], taps, strict=True)]
    windows = (map(slice, at, np.add(at, reach), strides) for at in np.ndindex(taps))
    patches = jnp.concatenate([padded[:, *window] for window in windows], -1)
    exactness = {name: params[name] for name in ("precision", "preferred_element_type")}
    out = jnp.dot(lax.collapse(patches, 0, -1), lax.collapse(kernel, 0, -1), **exactness)
    return out.reshape(*patches.shape[:-1], kernel.shape[-1])


def _is_fully_padded(params: dict[str, Any], taps: tuple[int, ...]) -> bool:
    """Whether it is the gradient, by its input, of a small convolution without padding."""
    is_dense = set(params["window_strides"] + params["lhs_dilation"] + params["rhs_dilation"]) == {1}
    is_full = all(tuple(margins) == (tap - 1, tap - 1) for margins, tap in zip(params["padding"], taps, strict=True))
    return is_dense and is_full and 1 < math.prod(taps) <= _FEW_TAPS


def _by_spreading(params: dict[str, Any], image: Array, kernel: Array) -> Array:
    """One matmul gives what each pixel adds to its neighbours. No time goes on multiplying the padding."""
    taps = kernel.shape[:-2]
    exactness = {name: params[name] for name in ("precision", "preferred_element_type")}
    shares = jnp.dot(lax.collapse(image, 0, -1), lax.collapse(jnp.moveaxis(kernel, -2, 0), 1), **exactness)
    shares = shares.reshape(*image.shape[:-1], *taps, kernel.shape[-1])

    def placed(at: tuple[int, ...]) -> Array:
        margins = [(tap - 1 - offset, offset) for tap, offset in zip(taps, at, strict=True)]
        return jnp.pad(shares[..., *at, :], [(0, 0), *margins, (0, 0)])

    return reduce(jnp.add, map(placed, np.ndindex(taps)))


def _grouped(array: Array, axis: int, groups: int) -> Array:
    return jnp.moveaxis(array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :]), axis, 0)
