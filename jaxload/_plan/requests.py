"""A plan's steps as work for the later stages."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxload._arrays import Array
from jaxload._plan.layout import Layout, Shape
from jaxload._plan.steps import Plan, Stretch

_SPAN = 2**15  # positions to evaluate at once: enough to hide Python, few enough to stay in cache


class Request(NamedTuple):
    """This process's share of a few consecutive batches. Arrays have the shape `(batches, *layout.slots.shape)`."""

    step: int
    layout: Layout
    rows: Array
    mask: Array = None
    keys: Array = None
    width: int | None = None
    epoch: Any = None

    def part(self, start: int, stop: int) -> "Request":
        step, layout, rows, mask, keys, width, epoch = self
        mask, keys = None if mask is None else mask[start:stop], None if keys is None else keys[start:stop]
        return Request(step + start, layout, rows[start:stop], mask, keys, width, epoch)


def requests(
    plan: Plan, start: int, stop: int, layout_of: Callable[[Shape], Layout], group: int, with_keys: bool
) -> Iterator[Request]:
    """Steps `start` to `stop`, a multiple of `group` at a time, or fewer where the batch's shape changes."""
    for stretch in plan.stretches():
        first, last = max(start, stretch.start), min(stop, stretch.stop)
        if first >= last:
            continue
        layout = layout_of(stretch.shape)
        count = -(-_SPAN // (group * layout.slots.size)) * group
        for step in range(first - first % group, last, count):
            span = Stretch(max(step, first), min(step + count, last), stretch.shape, stretch.width)
            epochs, positions, mask = plan.locate(span, layout.slots)
            keys = plan.run.example_keys(epochs, positions) if with_keys else None
            epoch = epochs if isinstance(epochs, int) else int(epochs.flat[0])
            yield Request(span.start, layout, plan.run.rows(epochs, positions), mask, keys, stretch.width, epoch)


def in_groups(requests: Iterator[Request], sizes: Iterator[int], stack: int) -> Iterator[Request]:
    """Cut to `sizes`. Stacks begin at multiples of `stack`, so a resumed epoch ends in the usual shapes."""
    for request in requests:
        start, count = 0, len(request.rows)
        while start < count:
            size = next(sizes)
            stop = start + size - (request.step + start) % min(size, stack)
            yield request.part(start, stop) if start or stop < count else request
            start = stop
