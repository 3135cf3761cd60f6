"""A plan's steps as work for the later stages."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxload._arrays import Array
from jaxload._plan.layout import Layout, Shape
from jaxload._plan.steps import Plan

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
        rows, mask, keys = (None if x is None else x[start:stop] for x in (self.rows, self.mask, self.keys))
        return Request(self.step + start, self.layout, rows, mask, keys, self.width, self.epoch)


def requests(
    plan: Plan, start: int, stop: int, layout_of: Callable[[Shape], Layout], sizes: Iterator[int], with_keys: bool
) -> Iterator[Request]:
    """Steps `start` to `stop`, in groups of the given `sizes`, or fewer where the batch's shape changes."""
    for stretch in plan.stretches():
        step, last = max(start, stretch.start), min(stop, stretch.stop)
        while step < last:
            layout, bounds = layout_of(stretch.shape), [0]
            while step + bounds[-1] < last and bounds[-1] * layout.slots.size < _SPAN:
                bounds.append(min(bounds[-1] + next(sizes), last - step))
            span = stretch._replace(start=step, stop=step + bounds[-1])
            epochs, positions, mask = plan.locate(span, layout.slots)
            keys = plan.run.example_keys(epochs, positions) if with_keys else None
            epoch = epochs if isinstance(epochs, int) else int(epochs.flat[0])
            request = Request(step, layout, plan.run.rows(epochs, positions), mask, keys, stretch.width, epoch)
            yield from map(request.part, bounds, bounds[1:]) if len(bounds) > 2 else [request]
            step = span.stop
