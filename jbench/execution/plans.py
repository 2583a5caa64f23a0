"""How runs are laid out on the machine."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import psutil

from jbench.errors import JbenchError, unknown

MAX_CHUNK = 65_536
_KINDS = ("auto", "cpu", "accelerator")
# A CPU gains from a vmap only while a step is so small that the overhead of each operation shows.
_SMALL_STEP_FLOPS = 2e7
_SMALL_STEP_CHUNK = 8
_SMALL_DATA_BYTES = 2**23  # Each run in a chunk has its own copy of its seed's data.
_LARGE_CHUNK_BYTES = 2**26
# An accelerator takes about as long for any chunk up to this size.
_SMALLEST_WIDE_CHUNK = 32
_SHAPES_AN_ARM = 3
_WASTED_SHARE = 0.15
_CALLS_A_BATCH = 4


@dataclass(frozen=True)
class Plan:
    """Overrides for the execution plan. What is left at its default is chosen for the back end.

    Attributes:
        kind: "cpu" runs small chunks, two at a time on each core, and "accelerator" the widest vmap that fits.
        chunk: The runs that one device trains at once.
        threads: The chunks that are in progress at once.
        memory: The bytes that a device may use.

    Examples:
        >>> import jbench as jb
        >>> jb.Plan("accelerator", memory=8 * 2**30).wide
        True
    """

    kind: str = "auto"
    chunk: int | None = None
    threads: int | None = None
    memory: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("plan", self.kind, _KINDS)
        for name, most in (("chunk", MAX_CHUNK), ("threads", 1024), ("memory", 2**50)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise JbenchError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")

    @property
    def wide(self) -> bool:
        return jax.default_backend() != "cpu" if self.kind == "auto" else self.kind == "accelerator"

    @property
    def devices(self) -> tuple[Any, ...]:
        return tuple(jax.local_devices())

    @property
    def workers(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # With two chunks a core, the core trains one while Python prepares the other.
        return self.threads or (1 if self.wide else -(-2 * cores // len(self.devices)))

    def workers_for(self, chunk_bytes: int) -> int:
        """Fewer for chunks that need much memory: one for each core, and no more than fit."""
        if self.threads or self.wide or chunk_bytes < _LARGE_CHUNK_BYTES:
            return self.workers
        return max(1, min(self.workers // 2, int(self.device_memory() // chunk_bytes)))

    def fixed_chunk(self, flops_per_step: float, bytes_per_seed: int) -> int | None:
        """The chunk size, or None where it follows the number of runs and the memory."""
        if self.chunk or self.wide:
            return self.chunk
        return _SMALL_STEP_CHUNK if flops_per_step < _SMALL_STEP_FLOPS and bytes_per_seed < _SMALL_DATA_BYTES else 1

    def device_memory(self) -> float:
        if self.memory:
            return self.memory
        stats = self.devices[0].memory_stats() or {}
        if "bytes_limit" in stats:
            return 0.8 * (stats["bytes_limit"] - stats["bytes_in_use"])
        return 0.5 * psutil.virtual_memory().available / len(self.devices)

    def peak_memory(self) -> int:
        """The most bytes that one device has held since the process began. On a CPU, the process's own."""
        if peak := max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self.devices):
            return int(peak)
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def plan_of(plan: Plan | None, chunk: int | None) -> Plan:
    if not isinstance(plan, Plan | None):
        raise JbenchError(f"plan is a jbench.Plan, such as Plan('accelerator'), not {plan!r}.")
    plan = plan or Plan()
    return plan if chunk is None else replace(plan, chunk=chunk)


def chunk_for(runs: int, compiled: Sequence[int], most: int = MAX_CHUNK) -> int:
    """The accelerator's chunk size for a batch of runs: one that is `compiled` already, unless that wastes too much."""

    def calls(chunk: int) -> int:
        return -(-runs // chunk)

    def suits(chunk: int) -> bool:
        is_full = chunk <= _SMALLEST_WIDE_CHUNK or runs >= (1 - _WASTED_SHARE) * calls(chunk) * chunk
        return is_full and calls(chunk) <= _CALLS_A_BATCH * calls(most)

    fitting = [chunk for chunk in compiled if chunk <= most]
    if suitable := list(filter(suits, fitting)):
        return max(suitable)
    if len(fitting) >= _SHAPES_AN_ARM:
        return min(fitting, key=lambda chunk: calls(chunk) * (chunk + _SMALLEST_WIDE_CHUNK // 4))
    # Rounded up by less than an eighth, so that similar batches share a program.
    needed = max(-(-runs // calls(most)), min(_SMALLEST_WIDE_CHUNK, 1 << (runs - 1).bit_length()))
    grain = 1 << max(0, needed.bit_length() - 4)
    return min(-(-needed // grain) * grain, most)
