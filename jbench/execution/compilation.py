"""JAX's cache of compiled programs, kept in jbench's cache folder."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jbench.execution.store import folder, limit_bytes, trim_if_due


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep compiled programs in the cache folder for the length of the block, unless JAX has a folder already.

    Afterwards the whole cache is trimmed to its limit.
    """
    limit = limit_bytes()
    try:
        with _kept_programs():
            yield
    finally:
        trim_if_due(limit)


@contextmanager
def _kept_programs() -> Iterator[None]:
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    if jax.config.values["jax_compilation_cache_dir"] or not _writable(folder() / "programs"):
        yield
        return
    ours = {"jax_compilation_cache_dir": str(folder() / "programs"), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in ours}

    def apply(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()

    apply(ours)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", "Error (reading|writing) persistent compilation cache")
            warnings.showwarning = partial(_removing_damaged, warnings.showwarning)
            yield
    finally:
        apply(before)


def _removing_damaged(show: Callable[..., None], message: Warning, *details: Any) -> None:
    """Show a warning, unless it is about the cache. JAX never overwrites a program that was cut short."""
    if not (found := re.match(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'", str(message))):
        return show(message, *details)
    if found[1] == "reading":  # JAX names the function and not the file, so its namesakes compile again too.
        for path in (folder() / "programs").glob(f"{glob.escape(found[2])}-*"):
            path.unlink(missing_ok=True)
    return None


def _writable(path: Path) -> bool:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(path, os.W_OK)
