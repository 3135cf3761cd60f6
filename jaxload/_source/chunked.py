"""Random access to data that can only be decoded a chunk at a time.

Under a global shuffle every batch touches many chunks, so each chunk is decoded once into temporary disk. An order
that stays nearby needs only a few chunks at a time, and those are kept in memory.
"""

import abc
import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree, groups_as_met, locate, offsets, overlaps
from jaxload._buffers import empty
from jaxload._hints import Hints
from jaxload._process import per_process
from jaxload._progress import progress
from jaxload._source.decoded import Column, DecodedCopy
from jaxload._source.ragged import Ragged
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec
from jaxload._storage.budget import Slot, disk_budget, memory_budget
from jaxload._take import take_rows

_LOADS_FOR_A_COPY = 3  # two blocks may share a chunk; more loads in one pass mean that it will keep coming back


def take_column(column: Column, rows: np.ndarray) -> np.ndarray:
    return column.read(rows) if isinstance(column, Ragged) else take_rows(column, rows)


class Chunked(Reader):
    """Chunks of `sizes[i]` rows, which decode to about `decoded_bytes[i]`. `template` is a chunk of no rows."""

    stays_home = True

    def __init__(self, sizes: np.ndarray, decoded_bytes: np.ndarray, template: Tree) -> None:
        self.chunk_starts, self._decoded_bytes, self._template = offsets(sizes), decoded_bytes, template
        self.returns_views = any(getattr(column, "returns_views", False) for column in jax.tree.leaves(template))

    @abc.abstractmethod
    def load(self, chunk: int, hints: Hints) -> Tree:
        """A chunk as a pytree of columns."""

    def __len__(self) -> int:
        return int(self.chunk_starts[-1])

    @functools.cached_property
    def spec(self) -> Tree:
        return jax.tree.map(
            lambda x: x.spec if isinstance(x, Ragged) else LeafSpec(x.shape[1:], x.dtype), self._template
        )

    @per_process
    def _kept(self) -> "_Kept":
        return _Kept(self._template, self.chunk_starts)

    @property
    def laborious(self) -> bool:  # type: ignore[override]
        return not self._kept.complete

    def check(self, start: int, stop: int, hints: Hints) -> None:
        if hints.block is None:
            chunks = [chunk for chunk, _, _ in overlaps(self.chunk_starts, start, stop)]
            needed = sum(self._decoded_bytes[chunk] for chunk in chunks) * hints.reach
            if needed > max(disk_budget(), memory_budget()):
                raise too_large_to_shuffle(needed, 4 * int(np.diff(self.chunk_starts)[chunks].max()), hints)

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        kept = self._kept
        if not kept.complete:
            chunks, within = locate(self.chunk_starts, rows)
            if hints.block is None:
                self._copy(np.unique(chunks[~kept.on_disk[chunks]]), hints)
            if not (len(rows) and kept.on_disk[chunks].all()):
                return kept.structure.unflatten(self._from_chunks(rows, chunks, within, hints))
        return kept.structure.unflatten(kept.copy.read(rows))

    def _copy(self, chunks: np.ndarray, hints: Hints) -> None:
        def copy(place: int) -> None:
            self._instead_of_waiting(chunks.item(place), map(int, chunks[place + 1 :]), hints)
            self._chunk(chunks.item(place), hints)
            advance(1)

        with progress("Decoding", len(chunks)) as advance:
            hints.threads.map(copy, range(len(chunks)), slow=True)

    def _from_chunks(self, rows: np.ndarray, chunks: np.ndarray, within: np.ndarray, hints: Hints) -> list[np.ndarray]:
        kept = self._kept
        like = [take_column(column, rows[:0]) for column in kept.template]
        results = [empty((len(rows), *leaf.shape[1:]), leaf.dtype) for leaf in like]

        def fill(item: tuple[int, Any]) -> None:
            chunk, places = item
            if hints.block == 0 and hints.sweep is not None and not self.remote:
                self._instead_of_waiting(chunk, self._following(chunk, hints.threads.count), hints)
            columns = self._chunk(chunk, hints)
            ids = rows[places] if columns is None else within[places]
            found = kept.copy.read(ids) if columns is None else (take_column(column, ids) for column in columns)
            for result, values in zip(results, found):
                result[places] = values

        wanted = groups_as_met(chunks)
        loads = sum(not kept.has(chunk) for chunk, _ in wanted)
        hints.threads.map(fill, wanted, slow=loads > 1)
        return results

    def _following(self, chunk: int, threads: int) -> Iterator[int]:
        """The next chunks, as far as they can wait in memory for their turn."""
        sizes = np.cumsum(self._decoded_bytes[chunk : chunk + threads])
        yield from range(chunk + 1, chunk + np.count_nonzero(sizes <= memory_budget() // 2))

    def _instead_of_waiting(self, chunk: int, later: Iterable[int], hints: Hints) -> None:
        """Threads often want the same chunks in the same order. While another decodes `chunk`, decode `later` ones."""
        kept = self._kept
        if kept.is_under_way(chunk):
            with contextlib.suppress(Exception):  # it is raised again in its turn
                for other in itertools.takewhile(lambda _: kept.is_under_way(chunk), later):
                    if not (kept.has(other) or kept.is_under_way(other)):
                        self._chunk(other, hints)

    def _chunk(self, chunk: int, hints: Hints) -> list[Column] | None:
        """A chunk's columns, or None if it is on temporary disk."""
        kept = self._kept
        with (slot := kept.slots[chunk]).lock:
            if kept.on_disk[chunk]:
                return None
            lasting = hints.block is None
            if (columns := slot.value) is None:
                columns = jax.tree.leaves(self.load(chunk, hints))
                lasting = lasting or slot.count(hints.sweep) >= _LOADS_FOR_A_COPY
            size = sum(column.nbytes for column in columns)
            if lasting and kept.store(chunk, columns, size):
                slot.drop()
                return None
            slot.keep(columns, size, 3 * hints.window * size // len(columns[0]))
            return columns


def too_large_to_shuffle(needed: float, block: int, hints: Hints) -> ValueError:
    shards = f", shards={round(1 / hints.share)}" if hints.share < 1 else ""
    return ValueError(
        f"A global shuffle of these files needs a decoded copy of {needed / 1e9:.3g} GB, and temporary disk has room "
        f"for {disk_budget() / 1e9:.3g} GB. Pass shuffle=jaxload.BlockShuffle({block}, 4{shards}), which needs none; "
        "or build a jaxload.cache; or point TMPDIR at a larger disk."
    )


class _Kept:
    """The chunks that this process holds: in memory, or in a `copy` on temporary disk."""

    copy: DecodedCopy

    def __init__(self, template: Tree, starts: np.ndarray) -> None:
        self.template, self.structure = jax.tree.flatten(template)
        self.slots = collections.defaultdict[int, Slot](Slot)
        self.on_disk, self.complete = np.diff(starts) == 0, False
        self._starts, self._lock = starts, threading.Lock()

    def has(self, chunk: int) -> bool:
        return self.slots[chunk].value is not None or self.on_disk.item(chunk)

    def is_under_way(self, chunk: int) -> bool:
        return self.slots[chunk].lock.locked() and not self.has(chunk)

    def store(self, chunk: int, columns: list[Column], size: int) -> bool:
        """Copy a chunk to disk, if there is room."""
        with self._lock:
            if not hasattr(self, "copy"):
                self.copy = DecodedCopy(self.template, int(self._starts[-1]))
        if not self.copy.write(int(self._starts[chunk]), columns, size):
            return False
        with self._lock:
            self.on_disk[chunk] = True
            self.complete = bool(self.on_disk.all())
        return True
