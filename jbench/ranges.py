"""An axis that is tuned on a log scale. The core and the engine share it, and it needs no JAX."""

from dataclasses import dataclass

from jbench.errors import JbenchError

RATE_NAMES = ("lr", "learning_rate")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    widen: bool = True

    def clip(self, value: float) -> float:
        return value if self.widen else min(max(value, self.low), self.high)


def log_range(low: float, high: float, *, widen: bool = True) -> Range:
    """An axis for a positive float, such as a learning rate, that is tuned on a log scale.

    Args:
        low: Where the search starts from below.
        high: Where it starts from above.
        widen: Whether the search may follow an optimum that lies outside. With False, no run leaves the range.

    Returns:
        An axis, for `arm`, `pure`, `script`, `command` or a space of the core.

    Examples:
        >>> import jbench as jb
        >>> round(jb.adam.over(lr=jb.log_range(1e-4, 1e-2)).middle()["lr"], 6)
        0.001
    """
    if not 1e-30 <= low < high <= 1e30:
        raise JbenchError(f"log_range({low}, {high}) needs 0 < low < high. To try zero, list the values instead.")
    return Range(float(low), float(high), widen)
