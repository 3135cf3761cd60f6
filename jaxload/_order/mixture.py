"""An order over several sets that keeps every prefix in proportion.

The sets are the leaves of a binary tree. Each node deals its draws to its two sides in a fixed ratio, as a straight
line is drawn in pixels, so the fate of any draw is a closed formula of its number.
"""

import bisect
import hashlib
import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Array, groups, offsets
from jaxload._checks import checked_int
from jaxload._order.keys import Key
from jaxload._order.locality import share_bounds
from jaxload._order.orders import Sampled, Sorted
from jaxload._order.run import Run
from jaxload._order.weighted import checked_weights

_DRAWS_IN_AN_EPOCH = 2**30  # so that a cursor's rows fit int32
_ONE = 2**64  # ratios are fixed-point numbers
_FINEST = 2**1024  # exact fractions would grow with each phase, and a long schedule would take hours
_HALF = Fraction(1, 2) + Fraction(2**24, _FINEST)  # and a hair, so that rounding to `_FINEST` changes no order


class _Node(NamedTuple):
    """Of its first m draws, `(m * ratio + lead) // _ONE` go left. A side is a node, or a set's index."""

    ratio: int
    lead: int
    left: Any
    right: Any


class _Phase(NamedTuple):
    """The draws from number `start` on, until the weights change."""

    start: int
    weights: tuple[float, ...]
    drawn: tuple[int, ...]  # from each set, before `start`
    root: _Node | int


class Schedule:
    """Which set each draw comes from."""

    def __init__(self, given: Mapping[int, Any], sets: int) -> None:
        starts = sorted(checked_int("A schedule's key, the rows drawn,", start) for start in given)
        if not starts or starts[0]:
            raise ValueError(f"A schedule must have weights from row 0, but its keys are {starts}. Add the key 0.")
        self.phases: list[_Phase] = []
        drawn, owed = [0] * sets, [Fraction(0)] * sets
        for start, stop in zip(starts, [*starts[1:], None]):
            values = checked_weights("mix's weights", given[start]).tolist()
            if len(values) != sets:
                raise ValueError(f"mix has {len(values)} weights for {sets} sets. Give one for each set.")
            root = _tree(values, owed)
            self.phases.append(_Phase(start, tuple(values), tuple(drawn), root))
            if stop is not None:
                total = sum(map(Fraction, values))
                for index, count in _counts(root, stop - start):
                    drawn[index] += count
                    owed[index] += Fraction(values[index]) / total * (stop - start) - count
                    if owed[index].denominator > _FINEST:
                        owed[index] = Fraction(round(owed[index] * _FINEST), _FINEST)
        self._starts = np.array(starts)

    def drawn(self, draws: int) -> list[int]:
        """How many of the first `draws` each set has."""
        phase = self.phases[bisect.bisect_right(self._starts, draws) - 1]
        counts = dict(_counts(phase.root, draws - phase.start))
        return [before + counts.get(index, 0) for index, before in enumerate(phase.drawn)]

    def for_lanes(self, lanes: int) -> "Schedule":
        """The schedule of one of `lanes` that draw side by side."""
        given = {-(-phase.start // lanes): phase.weights for phase in self.phases}
        return self if lanes == 1 else Schedule(given, len(self.phases[0].weights))

    def deal(self, draws: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Sets, each with the places in `draws` that fall to it and how many of its rows came before those."""
        for number, places in groups(np.searchsorted(self._starts, draws, side="right") - 1):
            phase = self.phases[number]
            stack = [(phase.root, np.arange(len(draws))[places], draws[places].astype(np.int64) - phase.start)]
            while stack:
                node, here, before = stack.pop()
                if isinstance(node, int):
                    yield node, here, before + phase.drawn[node]
                elif len(here):
                    goes_left = before.view(np.uint64) * node.ratio + node.lead >= _ONE - node.ratio
                    left, right = np.flatnonzero(goes_left), np.flatnonzero(~goes_left)  # quicker than masks
                    lefts = _lefts(node, before)
                    stack.append((node.left, here.take(left), lefts.take(left)))
                    stack.append((node.right, here.take(right), (before - lefts).take(right)))


def _tree(weights: Sequence[float], owed: Sequence[Fraction]) -> _Node | int:
    """Huffman's tree: its weights shrink fast with depth, so rounding errors on the way to a set sum to under 2."""
    heap: list[Any] = [(Fraction(weight), index, owed[index], index) for index, weight in enumerate(weights) if weight]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, rank, light_owed, left), (heavy, _, heavy_owed, right) = heapq.heappop(heap), heapq.heappop(heap)
        ratio = light / (light + heavy)
        # Rounding leans towards the side that earlier phases left short, so errors do not add up over phases.
        lead = _HALF + light_owed - ratio * (light_owed + heavy_owed)
        node = _Node(max(1, int(ratio * _ONE)), min(max(int(lead * _ONE), 0), _ONE - 1), left, right)
        heapq.heappush(heap, (light + heavy, rank, light_owed + heavy_owed, node))
    return heap[0][3]


def _counts(root: _Node | int, draws: int) -> Iterator[tuple[int, int]]:
    stack = [(root, draws)]
    while stack:
        node, count = stack.pop()
        if isinstance(node, int):
            yield node, count
        else:
            lefts = (count * node.ratio + node.lead) // _ONE
            stack += [(node.left, lefts), (node.right, count - lefts)]


def _lefts(node: _Node, before: np.ndarray) -> np.ndarray:
    """How many of `before` draws went left: the top of a 128-bit product, in 32-bit pieces."""
    half, draws = 2**32 - 1, before.view(np.uint64)
    ratio_high, ratio_low = divmod(node.ratio, 2**32)
    high, low = (draws >> 32, draws & half) if before.max() > half else (0, draws)
    carried = ((low * ratio_low + (node.lead & half)) >> 32) + high * ratio_low
    middle = low * ratio_high + (node.lead >> 32) + (carried & half)
    return ((middle >> 32) + (carried >> 32) + high * ratio_high).view(np.int64)


class MixedRun(Run):
    """A run over the sets' concatenation, in which each set goes through epochs of its own.

    Where the order has lanes, each lane follows the schedule by itself, through its own share of every set.
    """

    def __init__(
        self, key: Key | None, shuffle: Any, sizes: Sequence[int], schedule: Schedule, names: Sequence[str] | None
    ) -> None:
        super().__init__(key, False, sum(sizes))
        keys = [
            key and (key.child(index) if names is None else _named(key, names[index])) for index in range(len(sizes))
        ]
        shuffle = "indexed" if names is not None and shuffle is True else shuffle  # many tables would add up
        self._sets = [Run(own, shuffle, size) for own, size in zip(keys, sizes)]
        self.order, self._names, self._phases = self._sets[0].order, names, schedule.phases
        if isinstance(self.order, Sampled):
            raise ValueError(
                f'A mix takes shuffle=True, False, "indexed", LocalShuffle or BlockShuffle, not {shuffle!r}.'
            )
        # Each span visits every set in it. Only where that means sorting a table is a short first one worth it.
        self._first_span = 2**15 // len(sizes) if isinstance(self.order, Sorted) else 2**15
        self._longest_span = min(2**20, max(2**15, 2**9 * len(sizes)))
        self._starts, self._schedule = offsets(sizes), schedule.for_lanes(self.order.lanes)
        if names is not None or self.order.lanes > 1:  # then an epoch only counts draws, whatever sets there are
            self.length = _DRAWS_IN_AN_EPOCH // self.order.lanes * self.order.lanes

    @property
    def rows_per_order(self) -> float:
        """The draws that take as many orders as there are sets, in the phase that takes the most."""
        weights = np.array([phase.weights for phase in self._phases])
        weights /= weights.max(1, keepdims=True)  # so that their sum cannot overflow
        orders = (weights / [run.rows_per_order for run in self._sets]).sum(1) / weights.sum(1)  # for one draw
        return len(self._sets) / most if (most := float(orders.max())) else math.inf

    def rows(self, epochs: Array, positions: Array) -> np.ndarray:
        lanes = self.order.lanes
        draws, lane = np.divmod((epochs * self.length + positions).ravel(), lanes)
        rows = np.empty_like(draws)
        for index, places, before in self._schedule.deal(draws):
            run, mine = self._sets[index], lane[places]
            epoch, within = np.divmod(before, np.diff(share_bounds(run.n, lanes))[mine] if lanes > 1 else run.n)
            rows[places] = self._starts[index] + run.rows(epoch, within * lanes + mine)
        return rows.reshape(positions.shape)

    def signature(self, position: int) -> Any:
        begun = [(phase.start, phase.weights) for phase in self._phases if phase.start < position]
        if self._names is None:
            return [run.signature(0) for run in self._sets], begun
        # A set has no bearing on the rows so far until a phase gives it a weight.
        used = [index for index in range(len(self._sets)) if any(weights[index] for _, weights in begun)]
        sets = [(self._names[index], self._sets[index].signature(0)) for index in used]
        return sets, [(start, [weights[index] for index in used]) for start, weights in begun]


def _named(key: Key, name: str) -> Key:
    high, low = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4").tolist()
    return key.child(high).child(low)
