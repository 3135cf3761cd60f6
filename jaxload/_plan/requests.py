"""A plan's steps as work for the later stages."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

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
    plan: Plan, start: int, stop: int, layout_of: Callable[[Shape], Layout], group: int, with_keys: bool
) -> Iterator[Request]:
    """Steps `start` to `stop`, in groups of at most `group`."""
    for stretch in plan.stretches():
        first, last = max(start, stretch.start), min(stop, stretch.stop)
        if first >= last:
            continue
        layout = layout_of(stretch.shape)
        span = max(1, _SPAN // (layout.slots.size * group)) * group
        for step in range(first, last, span):
            count = min(span, last - step)
            epochs, positions, mask = plan.locate(stretch._replace(start=step, stop=step + count), layout.slots)
            keys = plan.run.example_keys(epochs, positions) if with_keys else None
            epoch = epochs if isinstance(epochs, int) else int(epochs.flat[0])
            request = Request(step, layout, plan.run.rows(epochs, positions), mask, keys, stretch.width, epoch)
            if isinstance(request.rows, jax.Array) and count <= group:
                yield request  # slicing on a device is a dispatch
            else:
                yield from (request.part(index, index + group) for index in range(0, count, group))
