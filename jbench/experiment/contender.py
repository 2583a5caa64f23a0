"""Where `lean` believes an arm's optimum to be, from the pilot and the seeds so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from jbench.experiment.ledger import Position
from jbench.experiment.pilot import SPACING, good_values, margin, noise_level

# A sweep counts as this many picks when its good values have a standard deviation of one spacing, and grows with their
# variance. So on a sharp optimum the picks soon outweigh the sweeps. On a flat one they are mostly noise, and do not.
_SWEEP_WEIGHT = 1.5
Item = TypeVar("Item")


@dataclass(eq=False)
class Contender:
    """What is known of one combination of choices. Each seed tries every contender, and picks among them.

    Attributes:
        combination: Its index among the arm's combinations.
        centre: The position around which the next seeds try.
        sweeps: The losses by position of the pilot's sweep along the first range, and of later wide ones.
        margins: By how much each best trial beat the next, which measures the noise.
        slopes: How far the first range's best value moves with each other range, by the pilot and then by each seed.
        losses: The pilot's lowest loss, and then each seed's.
        picks: Each seed's best position.
        slope: The estimate from `slopes`.
        spread: The standard deviation, in decades, of the first range's values that score about as well as the best.
    """

    combination: int
    centre: Position = ()
    sweeps: list[dict[Position, float]] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    slopes: list[Sequence[float]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    picks: list[Position] = field(default_factory=list)
    slope: Sequence[float] = ()
    spread: float = 0.0

    def record(self, pick: Position, losses: Sequence[float], slopes: Sequence[float]) -> None:
        """Add a seed's pick, with the losses of the trials that it picked from."""
        self.picks.append(pick)
        self.losses.append(min(losses))
        self.margins.append(margin(losses))
        self.slopes.append(slopes)

    def estimate(self) -> None:
        """Bring `centre`, `slope` and `spread` up to date."""
        if not self.centre:
            return
        picks = _settled(self.picks)
        self.centre, self.slope = _mean(picks) if picks else self.centre, _mean(_settled(self.slopes))
        sweeps = [sweep for sweep in self.sweeps if math.isfinite(min(sweep.values()))]
        if not sweeps:
            return
        noise, (first, *others) = noise_level(self.margins), self.centre
        means, variances = [], []
        for sweep in sweeps:
            mean, variance = good_values([position[0] for position in sweep], list(sweep.values()), noise)
            # The other ranges have moved since this sweep, and the first one's best value with them.
            moves = zip(self.slope, others, next(iter(sweep))[1:], strict=True)
            means.append(mean + sum(slope * (now - then) for slope, now, then in moves))
            variances.append(variance)
        self.spread = math.sqrt(sum(variances) / len(sweeps))
        weight = _SWEEP_WEIGHT * (self.spread / SPACING) ** 2 if picks else 1.0
        self.centre = ((weight * sum(means) + len(picks) * first) / (weight * len(sweeps) + len(picks)), *others)


def _settled(items: list[Item]) -> list[Item]:
    """All but the first quarter, which still carries the pilot's error."""
    return items[len(items) // 4 :]


def _mean(rows: Sequence[Sequence[float]]) -> tuple[float, ...]:
    return tuple(sum(column) / len(rows) for column in zip(*rows, strict=True))
