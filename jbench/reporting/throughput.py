"""What an experiment got out of its device, and which flag would get more."""

from collections.abc import Iterator, Sequence

from jbench.reporting.findings import Details, Row

_PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}
# An H100 at its bfloat16 peak does this in a tenth of a millisecond, which is less than a step's kernels take to start.
_IDLE_STEP_FLOPS = 1e11
_FEW_RUNS = 32
_LONG_FLOPS = 1e13  # An arm's runs together.


def rates(runs_per_second: float, flops_per_second: float | None) -> str:
    runs = f"{float(f'{runs_per_second:.3g}'):,g} runs/s"
    if not flops_per_second:
        return runs
    prefix = next((prefix for prefix, size in _PREFIXES.items() if flops_per_second >= size), "M")
    return f"{runs}, {flops_per_second / _PREFIXES[prefix]:.3g} {prefix}FLOP/s"


def memory(peak_bytes: int) -> str:
    return f"peak memory {peak_bytes / 2**30:.2f} GiB"


def achieved(rows: Sequence[Row]) -> str:
    """The rates of a single result's arms, or of a grid's slowest and fastest arm, and the memory."""
    details = rows[0].details
    arms = {"baseline": details.baseline, "idea": details.idea}
    if len(rows) > 1:
        every = (arm for row in rows for arm in (row.details.baseline, row.details.idea))
        slowest, *_, fastest = sorted(every, key=lambda arm: arm.runs_per_second or 0)
        arms = {"slowest arm": slowest, "fastest": fastest}
    parts = [
        f"{name} {rates(arm.runs_per_second, arm.flops_per_second)}"
        for name, arm in arms.items()
        if arm.runs_per_second
    ]
    if peak := details.budget.peak_memory_bytes:
        parts.append(memory(peak))
    return "; ".join(parts)


def advice(rows: Sequence[Row]) -> str:
    return " ".join(dict.fromkeys(sentence for row in rows for sentence in _advice(row.details)))


def _advice(details: Details) -> Iterator[str]:
    reproduce, flops, steps = details.reproduce, details.baseline.flops, details.budget.steps
    if reproduce.plan != "accelerator" or not flops or not steps:
        return
    chunk = reproduce.chunk.get("baseline") or _FEW_RUNS
    if details.protocol != "independent" and chunk < _FEW_RUNS and chunk * flops / steps < _IDLE_STEP_FLOPS:
        yield "So few small runs leave a GPU mostly idle: --protocol independent trains 7 for each seed at once."
    if reproduce.precision == "float32" and flops * details.n_seeds * (details.baseline.trials or 1) >= _LONG_FLOPS:
        yield "These long runs are in float32: --precision bfloat16 uses a GPU's tensor cores."
