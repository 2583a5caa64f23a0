"""Causal attention that never forms its scores, by cuDNN's kernel, and where that may be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array

from jbench.xla.autocast import is_mixed

_is_allowed = ContextVar("fused_attention", default=True)


@contextmanager
def unfused() -> Iterator[None]:
    """For code that may take second or forward derivatives of a model, which the kernel does not have."""
    token = _is_allowed.set(False)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def can_fuse(time: int, head_size: int) -> bool:
    return is_mixed() and _is_allowed.get() and _device_has_kernel(time, head_size)


def fused(query: Array, key: Array, value: Array) -> Array:
    """All are `[examples, heads, time, head size]`."""
    query, key, value = (each.swapaxes(1, 2).astype(jnp.bfloat16) for each in (query, key, value))
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn").swapaxes(1, 2)


@cache
def _device_has_kernel(time: int, head_size: int) -> bool:
    """Its limits depend on the card and on cuDNN's version, so the compiler is asked."""
    if jax.default_backend() != "gpu":
        return False
    heads = jax.ShapeDtypeStruct((1, 1, time, head_size), jnp.bfloat16)
    gradient = jax.grad(lambda *arrays: fused(*arrays).sum(), argnums=(0, 1, 2))
    try:
        jax.jit(gradient).lower(heads, heads, heads).compile()
    except (RuntimeError, ValueError):
        return False
    return True
