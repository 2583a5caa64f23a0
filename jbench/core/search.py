"""The `independent` protocol: where one seed's search tries, round by round.

Each round is a lattice around the best trial of the round before, moved by a uniform random shift. So the trials'
distances from the optimum have one distribution wherever that lies, and an arm gains nothing from where its range was
put. Seeds share nothing, so no error is common to them, which a paired test would take for an effect.

Every search ends with the same three rounds along its first range. They wipe out what an arm's further axes taught it
about that range, and give both arms as many trials in the last round, whose best is the seed's score.

A position has a number for each axis: the log10 of a range's value, or an index into a list. The functions of
positions take the arrays of JAX or of NumPy, so that the engine's search is this one too.
"""

import math
from collections.abc import Collection, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jbench.ranges import RATE_NAMES, Range

TRIALS = 7  # along one range
_LAST_WIDTHS = (4.2, 2.8, 1.05)  # decades, so the last round's trials are 0.15 apart
_JOINT_WIDTHS = (4.2, 2.8, 1.4)
_OVERHANG = 0.6  # decades by which the first round reaches past each end of a range
_NARROW = 0.5  # decades. Such a range holds a momentum or a discount, and is searched as if it were the usual 3 wide.
_WIDEST = 6.0  # decades that one round's usual trials may span


class Round(NamedTuple):
    """A round's trials, in arrays of the shape `[trials, axes]`.

    Attributes:
        points: A lattice in the unit cube.
        widths: The decades that it spans. At 0 an axis stays where the best trial was.
        choices: The index that is tried in a list, and -1 elsewhere.
        is_wary: Whether a far trial must have a good neighbour to be followed.
    """

    points: Any
    widths: Any
    choices: Any
    is_wary: Any


class Search:
    """The rounds for a space, in which a list is given by its length.

    `shared` are the lists that the opponent has too, at that length. The last rounds try all their combinations. The
    other lists, and all ranges but the first, are settled in joint rounds before those.
    """

    def __init__(self, space: Mapping[str, Range | int], shared: Collection[str]) -> None:
        self.names = sorted(space, key=lambda name: (isinstance(space[name], int), name not in RATE_NAMES, name))
        self.ranges = [axis for axis in map(space.get, self.names) if isinstance(axis, Range)]
        self._lengths = {name: axis for name in self.names if isinstance(axis := space[name], int)}
        padding = [0.0] * len(self._lengths)
        self._low = np.array([math.log10(axis.low) for axis in self.ranges] + padding)
        self._high = np.array([math.log10(axis.high) for axis in self.ranges] + padding)
        self._is_bounded = np.array([not axis.widen for axis in self.ranges] + padding, bool)
        span, is_rate = self._high - self._low, np.isin(self.names, RATE_NAMES)
        self._unit = np.where((span > 0) & (span < _NARROW) & ~is_rate, span / 3, 1)
        self.start = (self._low + self._high) / 2

        lists = [name for name, length in self._lengths.items() if length > 1]
        self.is_needed = bool(self.ranges or lists)
        has_own_axes = len(self.ranges) > 1 or any(name not in shared for name in lists)
        joint = self._rounds(len(self.ranges), _JOINT_WIDTHS, lists) if has_own_axes else []
        self.rounds = joint + self._rounds(min(len(self.ranges), 1), _LAST_WIDTHS, shared)
        # With no range the last round would repeat the luckiest of the joint ones. So those train on a spare seed.
        self.spare_rounds = 0 if self.ranges else len(joint)

    def trials(self, round: Round, centre: Any, shift: Any) -> Any:
        """The positions `[..., trials, axes]` around a `centre`. It and the uniform `shift` are `[..., axes]`."""
        xp, half = centre.__array_namespace__(), round.widths / 2
        centre = centre[..., None, :]
        centre = xp.where(self._is_bounded, xp.clip(centre, self._low + half, self._high - half), centre)
        along_ranges = centre + round.widths * ((round.points + shift[..., None, :]) % 1) - half
        return xp.where(round.choices < 0, along_ranges, round.choices)

    def best(self, round: Round, positions: Any, losses: Any) -> Any:
        """The index of the best of `[..., trials]`. If all diverged it is the lowest rate, which usually cures that."""
        xp = losses.__array_namespace__()
        losses = xp.where(xp.isfinite(losses), losses, xp.inf)
        if not self.ranges:
            return xp.argmin(losses, axis=-1)
        rates = positions[..., 0]
        losses = xp.where(round.is_wary[:, 0] & _are_flukes(rates, losses), xp.inf, losses)
        return xp.where(xp.any(xp.isfinite(losses), axis=-1), xp.argmin(losses, axis=-1), xp.argmin(rates, axis=-1))

    def beyond(self, position: Any) -> Any:
        """For each range, the decades, or narrower units, by which a position lies past the last step inside it."""
        xp, step = position.__array_namespace__(), self._widths(_LAST_WIDTHS[-1]) / TRIALS
        distance = xp.maximum(self._low + step - position, position - self._high + step)
        return (distance / self._unit)[..., : len(self.ranges)]

    def _rounds(self, moved: int, widths: tuple[float, ...], lists: Collection[str]) -> list[Round]:
        """Rounds that move the first few ranges, each at every combination of these lists."""
        tried = [range(length) if name in lists else [-1] for name, length in self._lengths.items()]
        combinations = np.array(list(product(*[[-1]] * len(self.ranges), *tried)))
        rounds = []
        for width in widths if moved else widths[:1]:
            spans = np.where(np.arange(len(self.names)) < moved, self._widths(width), 0)
            size = TRIALS * moved**2 * math.ceil(spans.max(initial=0) / _WIDEST) or 1
            points = np.tile(_lattice(size, moved, len(self.names)), (len(combinations), 1))
            # The last round is too narrow to come back from a wrong turn in the one before.
            is_wary = np.full(points.shape, widths == _LAST_WIDTHS and width == widths[-2] and size == TRIALS)
            rounds.append(Round(points, np.broadcast_to(spans, points.shape), combinations.repeat(size, 0), is_wary))
        return rounds

    def _widths(self, width: float) -> Any:
        """A round's width for each axis. The first covers a range of any size, and none leaves a bounded one."""
        span, first = self._high - self._low, _LAST_WIDTHS[0]
        free = np.maximum(span + 2 * _OVERHANG, first) if width == first else width
        return np.where(self._is_bounded, span * width / first, free * self._unit)


def _are_flukes(rates: Any, losses: Any) -> Any:
    """In each line of trials, the outer four, but for those beside one of the best three or beside one that diverged.

    Far too high a rate sometimes trains well by luck, amid rates that do not.
    """
    xp, lines = losses.__array_namespace__(), (*losses.shape[:-1], -1, TRIALS)
    places, ranks = (xp.argsort(xp.argsort(each.reshape(lines), stable=True)) for each in (rates, losses))
    vouches = (ranks < 3) | xp.isinf(losses.reshape(lines))
    are_neighbours = abs(places[..., :, None] - places[..., None, :]) == 1
    is_vouched_for = xp.any(are_neighbours & vouches[..., None, :], axis=-1)
    return ((abs(places - TRIALS // 2) > 1) & ~is_vouched_for).reshape(losses.shape)


def _lattice(size: int, moved: int, axes: int) -> Any:
    """Of the lattices `i × (1, a, a², ...) / size` (Korobov, 1959), the one whose points lie farthest apart."""

    def points(a: int) -> Any:
        return np.outer(np.arange(size), [pow(a, axis, size) for axis in range(axes)]) % size

    def closest(a: int) -> int:
        steps = points(a)[1:, :moved]
        return int(np.sum(np.minimum(steps, size - steps) ** 2, axis=1).min(initial=size**2))

    return points(max(range(1, size + 1), key=closest)) / size
