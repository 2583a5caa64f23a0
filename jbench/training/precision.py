"""The precision at which runs are traced."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def precision() -> str:
    """The precision of training's matmuls: what JAX was told, or else float32."""
    return jax.config.values["jax_default_matmul_precision"] or "float32"


def stated(function: Callable[P, T]) -> Callable[P, T]:
    """Trace it at that precision. Left to itself, a GPU takes TF32 and a TPU bfloat16, which moves single seeds."""

    @wraps(function)
    def at_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision(precision()):
            return function(*args, **kwargs)

    return at_precision
