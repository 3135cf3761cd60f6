"""The plan of a stream, whose rows have no ids."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import objects
from jaxload._order.keys import Key
from jaxload._plan.cursor import Cursor, fingerprint
from jaxload._plan.interleave import OPEN_FILES, ShardRows
from jaxload._plan.last_batch import REMEDY, Uneven, check_last_batch, count_batches, last_shape, nothing_left, padded
from jaxload._plan.layout import Shape
from jaxload._plan.plan import OneEpoch, Place
from jaxload._plan.requests import Asking, Request
from jaxload._process import process_wide

_MOST_PAUSED = 4

# Streams that stand where an epoch stopped, so that the next need not replay all before it.
_paused = process_wide(lambda: collections.OrderedDict[Any, "_Reading"]())


class Stream(NamedTuple):
    """What a plan needs of a stream.

    Attributes:
        rows: Makes this shard's rows, for a key.
        shards: How many shards there are.
        signatures: What decides the order. Cursors get the first, and may have any.
        identity: Equal for two streams only if they give the same rows.
    """

    rows: Callable[[Key | None], ShardRows]
    shards: int
    signatures: list[Any]
    identity: Any


class _Reading:
    """A shard's rows, from some place on."""

    def __init__(self, shard: ShardRows, skip: int, repeat: bool) -> None:
        self.shard, self.passes = shard, shard.passes(skip, repeat)
        self.rows = itertools.chain.from_iterable(self.passes)


class StreamPlan(OneEpoch):
    """Without `steps`, an epoch is one pass. With them, epochs are consecutive stretches of one endless run.

    If `numbered`, steps are counted from the start of the run, even where that takes a pass over the files.
    """

    locality = 0, 0

    def __init__(
        self,
        key: Key | None,
        stream: Stream,
        shape: Shape,
        epoch: int,
        steps: int | None,
        last_batch: str,
        uneven: Uneven,
        resume: Any,
        numbered: bool,
    ) -> None:
        check_last_batch(last_batch)
        super().__init__(key, shape)
        self.epoch, self.padded, self._last_batch = epoch, last_batch == "pad", last_batch
        self._stream, self._given_steps, self._numbered = stream, steps, numbered
        if steps is None and last_batch == "partial" and (math.prod(shape[:-1]) > 1 or uneven((1,) * len(shape))):
            raise ValueError(f"A stream's last batch may not split evenly over devices or a batch shape. {REMEDY}")
        done = self.rows_done(resume)
        self.begin = epoch, 0 if done == math.inf else int(done)
        self.length = 0 if done == math.inf else None if steps is None else max(0, steps - self.begin[1] // self.size)

    @property
    def steps(self) -> int:  # type: ignore[override]
        if self._given_steps is None and "_counted" not in vars(self):
            with contextlib.closing(self._shard().passes(0, False)) as passes:
                rows = sum(1 for _ in itertools.chain.from_iterable(passes))
            self._counted: int = count_batches(rows, self.size, self._last_batch)
        return self._counted if self._given_steps is None else self._given_steps

    def _shard(self) -> ShardRows:
        return self._stream.rows(self.key and self.key.at_epoch(self.epoch if self._given_steps is None else 0))

    def rows_done(self, resume: Any) -> float:
        """With steps, a cursor names a row of the one long run, and epochs of another size go on from just there."""
        if not self._given_steps:
            return super().rows_done(resume)
        epoch, rows = self.resumed(resume)
        beyond, rows = divmod(rows, self._given_steps * self.size)
        if epoch + beyond < self.epoch:
            return rows % self.size  # the cursor's epoch has whole batches, so it ends this far into the next
        return rows if epoch + beyond == self.epoch else math.inf

    def place_of(self, step: int) -> Place:
        return super().place_of(step) if step else (0, 0)

    def place_after(self, rows: int, finished: bool) -> Place:
        # With steps, an epoch has no end of its own, so a larger number goes on from here.
        return (self.epoch + 1, 0) if finished and self._given_steps is None else (self.epoch, self.begin[1] + rows)

    def signature(self, place: Place) -> Any:
        if place[0]:  # where a later epoch begins depends on how long each is
            return self._stream.signatures[0], self._given_steps and self._given_steps * self.size
        return self._stream.signatures[0]

    def fits(self, cursor: Cursor) -> bool:
        signatures = self.signature(cursor[:2]), *self._stream.signatures  # format 1 may leave the epochs' size out
        return cursor.fingerprint in [fingerprint(self.key, signature) for signature in signatures]

    def rows_at(self, step: int) -> np.ndarray:
        raise TypeError("A stream's rows have no ids. To see a batch again, pass its step as resume.")

    def groups(self, asking: Asking) -> Generator[list[Request], None, None]:
        if self.length == 0:
            return
        endless, shards = self._given_steps is not None, self._stream.shards
        skip = (self.epoch * self.steps * self.size if endless else 0) + self.begin[1]
        identity = self._stream.identity, self.key and self.key.data.tobytes()
        reading = _paused().pop((identity, skip), None) if endless else None
        reading = reading or _Reading(self._shard(), skip // shards, endless)
        reading.shard.threads[0] = asking.threads.beside(min(OPEN_FILES, asking.threads.count))
        try:
            yield from self._groups(reading.rows, asking)
        except BaseException:
            reading.passes.close()
            raise
        if self.length:
            _paused()[identity, skip + self.length * self.size] = reading
            if len(_paused()) > _MOST_PAUSED:
                _paused().popitem(last=False)

    def _groups(self, rows: Iterator[Any], asking: Asking) -> Iterator[list[Request]]:
        layout, position, left = asking.layout_of(self.shape), self.begin[1], self.length or math.inf
        key, each = asking.with_keys and self.key and self.key.at_epoch(self.epoch), layout.slots.size
        first_step = self.epoch * self.steps if self.epoch and (self._numbered or self._given_steps) else 0

        def request(values: np.ndarray, layout: Any, mask: Any, position: int) -> Request:
            values = values.reshape(-1, *layout.slots.shape)
            starts = np.arange(position, position + len(values) * self.size, self.size).reshape(
                -1, *[1] * len(self.shape)
            )
            keys = key.examples(starts + layout.slots[None]) if key else None
            mask = mask.reshape(values.shape) if self.padded else None
            step = first_step + position // self.size
            return Request(range(step, step + len(values)), layout, values, mask, keys, None, self.epoch)

        while left:
            taken, wanted, fault = list[Any](), int(min(left, asking.group())), None
            try:
                taken.extend(itertools.islice(rows, wanted * each))
            except Exception as error:  # the batches before a fault are still due
                fault = error
            values, (full, real) = objects(taken), divmod(len(taken), each)
            group = [request(values[: full * each], layout, np.ones(full * each, bool), position)] if full else []
            position, left = position + full * self.size, left - full if full == wanted else 0
            if real and not fault and (shape := last_shape(real, self.shape, self._last_batch, lambda _: None)):
                places, mask = padded(np.arange(math.prod(shape)), real)
                group.append(request(values[full * each :][places], asking.layout_of(shape), mask, position))
            elif real and not fault and not position:
                raise nothing_left(real, self.size)
            if group:
                yield group
            if fault:
                raise fault
