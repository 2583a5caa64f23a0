"""The precision at which runs are traced.

It travels as JAX's default matmul precision, which belongs to a thread and is part of every `jit`'s key. Where that is
"bfloat16", a `Net` runs its model in mixed precision. So code that asks for a higher one, as probes do, gets float32.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def precision(asked: str | None = None) -> str:
    """The precision of training: what was asked for, or what JAX was told, or else float32."""
    told = jax.config.values["jax_default_matmul_precision"] or "float32"
    # To JAX these two are the same, and mean TF32 on a GPU. Only asking jbench gives mixed precision.
    return asked or ("default" if told == "bfloat16" else told)


def at(asked: str | None) -> AbstractContextManager[Any]:
    """Trace at that precision. Left to itself, a GPU takes TF32 and a TPU bfloat16, which moves single seeds."""
    return jax.default_matmul_precision(precision(asked))


def stated(function: Callable[P, T]) -> Callable[P, T]:
    """Trace it at the usual precision, whichever was asked for: all precisions get the same data and first weights."""

    @wraps(function)
    def at_precision(*args: P.args, **kwargs: P.kwargs) -> T:
        with at(None):
            return function(*args, **kwargs)

    return at_precision
