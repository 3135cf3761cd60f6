"""Reading many ranges of bytes from many files. This is where jaxload chooses what to fetch, and what to keep."""

import collections
import contextlib
import itertools
import operator
import os
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from jaxload._arrays import groups, groups_as_met, offsets
from jaxload._faults import DamagedFile, blaming
from jaxload._hints import Hints
from jaxload._process import per_process, process_wide
from jaxload._storage.budget import Scratch, Slot, memory_budget
from jaxload._storage.files import File, LocalFile
from jaxload._storage.joining import joined
from jaxload._storage.remote import check_all, read_ranges

BLOCK_BYTES = 4 * 2**20
_SMALL_BYTES = 2**19  # remote data up to this size is simply kept
_SMALLEST_BLOCK = 2**15
_USES_FOR_A_COPY = 4  # a block is copied once it has cost this many requests
_CHEAP_GAP, _SPARE_BYTES = 2**14, 2**25  # unwanted bytes between two ranges, and in a whole read
_OPEN_STREAMS = 16
_AT_ONCE = 16  # blocks of `BLOCK_BYTES` to fetch or unpack, so that memory stays bounded
_MANY_FILES, _FEW_RANGES, _FEW_BYTES = 8, 16, 2**15

Piece = tuple[np.ndarray, Any, np.ndarray]
"""Some bytes, the places of the ranges that lie in them, and where in them each of those starts."""

_streams = process_wide(lambda: collections.OrderedDict[File, IO[bytes]]())  # compressed files, where last read


class _Kept:
    """The blocks of some files that are in memory or on temporary disk."""

    def __init__(self) -> None:
        self.slots = collections.defaultdict[tuple[int, int, int], Slot](Slot)  # by file, block size and block
        self.on_disk: dict[tuple[int, int, int], tuple[int, int]] = {}
        self.turns = collections.defaultdict[int, threading.Lock](threading.Lock)
        self.whole: bool | None = None  # whether remote files are fetched whole
        self.scratch: Scratch | None = None
        self.lock = threading.Lock()

    def __contains__(self, key: tuple[int, int, int]) -> bool:
        return key in self.on_disk or self.slots[key].value is not None

    def get(self, key: tuple[int, int, int]) -> np.ndarray | None:
        if self.scratch and key in self.on_disk:
            start, size = self.on_disk[key]
            return self.scratch.memory()[start : start + size]
        return self.slots[key].value

    def afford(self, size: int) -> bool:
        with self.lock:
            self.scratch = self.scratch or Scratch()
            return self.scratch.afford(size)

    def put(self, key: tuple[int, int, int], data: np.ndarray, on_disk: bool, least_budget: int = 0) -> None:
        if self.scratch and on_disk:
            self.on_disk[key] = self.scratch.write(data), len(data)
        else:
            self.slots[key].keep(data, len(data), least_budget)


class Ranges:
    """Files whose rows have about `row_bytes` bytes. Ranges up to `gap` bytes apart share a request.

    Local files are `mapped`, or else read. Remote ones are asked for exactly the ranges, unless the hints show that
    whole blocks will be needed anyway. Compressed ones are unpacked block by block.
    """

    def __init__(self, files: Sequence[File], row_bytes: float, gap: int = 256, mapped: bool = True) -> None:
        self.files, self._row_bytes, self._gap, self._mapped = files, row_bytes, gap, mapped
        self.remote = any(file.remote for file in files)
        self._direct = np.array([file.remote and file.seekable for file in files], bool)
        self._many_local = len(files) >= _MANY_FILES and all(isinstance(file, LocalFile) for file in files)
        self._packed = not all(file.seekable for file in files)
        self._small = sum(file.size for file in files) <= _SMALL_BYTES

    @per_process
    def _kept(self) -> _Kept:
        return _Kept()

    def read(self, file: int, start: int, stop: int, hints: Hints) -> bytes:
        pieces = self.pieces(np.array([file]), np.array([start]), np.array([stop - start]), hints)
        return b"".join(memory[at : at + stop - start].tobytes() for memory, _, starts in pieces for at in starts)

    def pieces(self, which: np.ndarray, starts: np.ndarray, sizes: np.ndarray, hints: Hints) -> Iterator[Piece]:
        """The `sizes[i]` bytes from `starts[i]` of file `which[i]`. Copy them out before asking for the next piece."""
        everything = np.arange(len(which))
        if self.remote and (direct := self._direct[which]).any():
            yield from self._remote(everything[direct], which[direct], starts[direct], sizes[direct], hints)
            everything, which, starts, sizes = (each[~direct] for each in (everything, which, starts, sizes))
        if self._many_local and _scattered(which, sizes):
            order = np.argsort(which, kind="stable")
            yield self._joined(which[order], starts[order], sizes[order]), order, offsets(sizes[order])[:-1]
            return
        packed = []
        for index, places in groups_as_met(which) if self._packed else groups(which):
            file = self.files[index]
            if isinstance(file, LocalFile):
                file.check()  # reading past the end of a shortened file would kill the process
                memory, at = _local(file, starts[places], sizes[places], self._mapped)
                yield memory, everything[places] if self.remote else places, at
                file.check()
            else:
                packed.append((index, places))
        if not packed:
            return
        for some in itertools.batched(packed, max(1, min(_AT_ONCE, memory_budget() // (4 * BLOCK_BYTES)))):
            self._unpack_together([(index, starts[places]) for index, places in some], hints)
            for index, places in some:
                yield from self._unpacked(index, everything[places], starts[places], sizes[places], hints)

    def _joined(self, which: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Ranges of local files, end to end."""
        found, spans = list[bytes](), zip(which.tolist(), starts.tolist(), sizes.tolist())
        for index, mine in itertools.groupby(spans, operator.itemgetter(0)):
            file: Any = self.files[index]
            file.check()
            found += _slices(file, [span[1:] for span in mine], self._mapped)
            file.check()
        return np.frombuffer(b"".join(found), np.uint8)

    def _remote(self, places: Any, which: Any, starts: Any, sizes: Any, hints: Hints) -> Iterator[Piece]:
        kept, left = self._kept, np.ones(len(places), bool)
        if kept.whole is None:  # one file answers for all
            kept.whole = self._small or not self.files[which[0]].serves_ranges()
        whole = kept.whole
        if size := 2**62 if whole else self._block_size(hints):
            blocks, within = np.divmod(starts, size)
            count = int(blocks.max()) + 1
            labelled = groups_as_met(np.where(within + sizes <= size, which * count + blocks, -1))
            wanted = [((label // count, size, label % count), mine) for label, mine in labelled if label >= 0]
            # Under a global shuffle, a block earns its copy. The first batches then need not wait for many.
            earning, on_disk = hints.block is None and not whole, not self._small and (whole or hints.block is None)

            def block(item: tuple[tuple[int, int, int], Any]) -> np.ndarray | None:
                (key, mine), file = item, self.files[item[0][0]]
                start, stop = key[2] * size, min(file.size, (key[2] + 1) * size)
                with kept.slots[key].lock:
                    if (data := kept.get(key)) is None:
                        if earning and kept.slots[key].count(None, len(starts[mine])) < _USES_FOR_A_COPY:
                            return None
                        if not (affordable := on_disk and kept.afford(stop - start)) and earning:
                            return None
                        data = np.frombuffer(file.read(start, stop), np.uint8)
                        file.check()
                        kept.put(key, data, affordable, int(3 * hints.window * self._row_bytes))
                return data

            for some in itertools.batched(wanted, max(_AT_ONCE, _AT_ONCE * BLOCK_BYTES // size)):
                missing = any(key not in kept for key, _ in some)
                for (_, mine), data in zip(some, hints.threads.map(block, some, slow=missing)):
                    if data is not None:
                        left[mine] = False
                        yield data, places[mine], within[mine]
        if left.any():
            # A subset in stored order leaves gaps, which are quicker to fetch than to ask around.
            spare = min(_CHEAP_GAP, _SPARE_BYTES // int(left.sum())) * (hints.block == 0 and hints.share == 1)
            memory, at = self._fetch(which[left], starts[left], sizes[left], max(self._gap, spare))
            yield memory, places[left], at

    def _block_size(self, hints: Hints) -> int:
        """The blocks that are worth fetching whole, or 0."""
        if not hints.in_blocks:
            return 0
        if hints.block is None:
            return BLOCK_BYTES
        block = int(hints.block * self._row_bytes)
        size = min(BLOCK_BYTES, max(block // 8, min(block // 2, _SMALLEST_BLOCK)))
        return 1 << size.bit_length() - 1 if size >= max(min(_SMALLEST_BLOCK, BLOCK_BYTES), 4 * self._row_bytes) else 0

    def _fetch(
        self, which: np.ndarray, starts: np.ndarray, sizes: np.ndarray, gap: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ranges in one buffer, and where each starts there."""
        indices, begins, ends, request = joined(which, starts, starts + sizes, gap)
        files: Any = [self.files[index] for index in indices.tolist()]
        asked = list(zip(files, begins.tolist(), ends.tolist()))
        replies = read_ranges(asked)
        check_all([file for file in dict.fromkeys(files) if file.needs_check])
        data = b"".join(
            got[start:stop] if len(got) == file.size else got for got, (file, start, stop) in zip(replies, asked)
        )
        return np.frombuffer(data, np.uint8), (offsets(ends - begins)[:-1] - begins)[request] + starts

    def _unpack_together(self, wanted: list[tuple[int, np.ndarray]], hints: Hints) -> None:
        """Unpack each file up to its first start. A global shuffle keeps every block, so it goes on to the last."""
        far = np.ndarray.argmax if hints.block is None else np.ndarray.argmin
        keys = [(index, BLOCK_BYTES, starts.item(far(starts)) // BLOCK_BYTES) for index, starts in wanted]
        if len(missing := [key for key in keys if key not in self._kept]) > 1:
            hints.threads.map(lambda key: len(self._unpack(key[0], key[2], hints)), missing, slow=True)

    def _unpacked(self, index: int, places: Any, starts: Any, sizes: Any, hints: Hints) -> Iterator[Piece]:
        blocks, within = np.divmod(starts, BLOCK_BYTES)
        for first, mine in groups(blocks):
            end = int((within + sizes)[mine].max())
            run = [self._unpack(index, first + later, hints) for later in range(max(1, -(-end // BLOCK_BYTES)))]
            if sum(map(len, run)) < end:
                raise DamagedFile(f"{self.files[index].name} ends early. Copy it again.")
            if len(run) == 1:
                yield run[0], places[mine], within[mine]
                continue
            over = (within + sizes)[mine] > BLOCK_BYTES  # only these rows need the blocks joined
            low = int(within[mine][over].min())
            run[-1] = run[-1][: end - (len(run) - 1) * BLOCK_BYTES]
            yield run[0], places[mine][~over], within[mine][~over]
            yield np.concatenate([run[0][low:], *run[1:]]), places[mine][over], within[mine][over] - low

    def _unpack(self, index: int, block: int, hints: Hints) -> np.ndarray:
        """A block of a compressed file. Those before it must be unpacked too, so they are kept as well."""
        kept, file = self._kept, self.files[index]
        if (data := kept.get((index, BLOCK_BYTES, block))) is not None:
            return data
        with kept.turns[index], blaming(file.name), contextlib.ExitStack() as closing:
            if (data := kept.get((index, BLOCK_BYTES, block))) is not None:
                return data
            stream = _streams().pop(file, None)
            if stream is None or closing.enter_context(stream).tell() > block * BLOCK_BYTES:
                stream = closing.enter_context(file.open(BLOCK_BYTES if file.remote else 2**16))
            data = np.zeros(0, np.uint8)
            for number in range(stream.tell() // BLOCK_BYTES, block + 1):
                data = np.frombuffer(stream.read(BLOCK_BYTES), np.uint8)
                file.check()
                if (key := (index, BLOCK_BYTES, number)) not in kept.on_disk:
                    kept.put(key, data, hints.block != 0 and kept.afford(len(data)))
            if len(data) == BLOCK_BYTES:  # more may follow
                closing.pop_all()
                _streams()[file] = stream
                if len(_streams()) > _OPEN_STREAMS:
                    _streams().popitem(last=False)[1].close()
        return data


def _local(file: LocalFile, starts: np.ndarray, sizes: np.ndarray, mapped: bool) -> tuple[np.ndarray, np.ndarray]:
    if mapped and (memory := file.kept_map()) is not None:
        return memory, starts
    if mapped and len(starts) > 16:
        return file.map(), starts
    found = _slices(file, list(zip(starts.tolist(), sizes.tolist())), mapped=False)
    return np.frombuffer(b"".join(found), np.uint8), offsets(sizes)[:-1]


def _slices(file: LocalFile, spans: list[tuple[int, int]], mapped: bool) -> list[bytes]:
    """The bytes for each start and size."""
    if mapped and (memory := file.kept_map()) is not None:
        whole = memory.data
        return [whole[start : start + size].tobytes() for start, size in spans]
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        found = [os.pread(descriptor, size, start) for start, size in spans]
    finally:
        os.close(descriptor)
    if sum(map(len, found)) < sum([size for _, size in spans]):
        raise file.changed()
    return found


def _scattered(which: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether each file gives so little that a piece for each would cost more than one more copy."""
    files = np.count_nonzero(np.bincount(which))
    return bool(files >= _MANY_FILES and len(which) <= files * _FEW_RANGES and sizes.sum() <= files * _FEW_BYTES)
