"""A plan's steps as work for the later stages."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Array
from jaxload._plan.layout import Layout, Shape
from jaxload._threads import Threads


class Request(NamedTuple):
    """This process's share of a few batches. Arrays have the shape `(batches, *layout.slots.shape)`.

    Attributes:
        steps: Each batch's number in the whole run.
        rows: Row ids, or for a stream the rows themselves.
        keys: The bits of each example's key, along one more axis.
        width: What ragged leaves are padded to.
    """

    steps: Sequence[int]
    layout: Layout
    rows: Array
    mask: Array = None
    keys: Array = None
    width: int | None = None
    epoch: Any = None

    def part(self, start: int, stop: int) -> "Request":
        steps, layout, rows, mask, keys, width, epoch = self
        mask, keys = None if mask is None else mask[start:stop], None if keys is None else keys[start:stop]
        return Request(steps[start:stop], layout, rows[start:stop], mask, keys, width, epoch)


class Asking(NamedTuple):
    """How an iterator wants its requests. `group()` gives the number of batches for the next read."""

    layout_of: Callable[[Shape], Layout]
    with_keys: bool
    group: Callable[[], int]
    threads: Threads


def in_groups(requests: Iterator[Request], group: Callable[[], int]) -> Iterator[list[Request]]:
    """Cut long requests and gather short ones, so that each list has `group()` batches."""
    gathered: list[Request] = []
    room = 0
    for request in requests:
        start, count = 0, len(request.rows)
        while start < count:
            room = room or group()
            stop = min(count, start + room)
            gathered.append(request.part(start, stop) if stop - start < count else request)
            room, start = room - (stop - start), stop
            if not room:
                yield gathered
                gathered = []
    if gathered:
        yield gathered


def alike_together(group: list[Request]) -> list[Request]:
    """One request for each kind of batch in a group, so that one read serves them all."""
    kinds: dict[Any, list[Request]] = {}
    for request in group:
        kinds.setdefault((request.layout, request.width), []).append(request)
    joined = []
    for requests in kinds.values():
        steps, _, *arrays, _, _ = zip(*requests)
        rows, mask, keys = (None if each[0] is None else np.concatenate(each) for each in arrays)
        joined.append(requests[0]._replace(steps=list(itertools.chain(*steps)), rows=rows, mask=mask, keys=keys))
    return joined
