"""The interface of jaxload's own sources. A user's source is wrapped in one."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import thread_time
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import Tree, offsets
from jaxload._hints import Cost, Hints
from jaxload._source.batches import copy_ragged, size_in_bytes, snapshot, unstack
from jaxload._source.source import Source, check_column, pick
from jaxload._source.spec import PROBES
from jaxload._storage.listing import TextOrder
from jaxload._take import take_rows
from jaxload._threads import Threads


class Span(NamedTuple):
    """Some consecutive rows of a reader."""

    reader: "Reader"
    start: int
    stop: int


class Reader(Source):
    """A source that takes hints, and can say what it is made of. Only `__len__`, `read` and `spec` must be written.

    It never changes once it is made, and keeps whatever cannot be pickled in `per_process` attributes.

    Attributes:
        sources: The readers that this one reads from.
        computes: Whether a read runs users' code or a decoder. Then its cost is unknown, and `spec` may read a row.
        laborious: Whether a read of this reader itself may unpack, parse or reorder values, and lets go of the GIL.
        opens_files: Whether a read opens a file for each row. Threads then help only if the storage is slow.
        remote: Whether a read waits for remote storage.
        returns_views: Whether the ragged rows that `read` gives may be shared with the source.
        shares_objects: Whether that also holds for other objects, such as lists and dicts.
        takes_turns: Whether a read holds a lock of the whole process, so that a second thread could only wait for it.
        stays_home: Whether a worker process asks its parent for these rows, and gets no copy of the source.
        text_order: Set if the rows follow file names whose text order may not be the one that the user has in mind.
        kin: Columns that can be read `together` have the same object here.
    """

    thread_safe = True
    sources: Sequence["Reader"] = ()
    computes = laborious = opens_files = remote = returns_views = shares_objects = takes_turns = stays_home = False
    text_order: TextOrder | None = None
    kin: Any = None

    def __init__(self, *sources: "Reader") -> None:
        self.sources = sources
        if sources and not self.computes:
            self.takes_turns = all(source.takes_turns for source in sources)
        for flag in "computes", "opens_files", "remote", "returns_views", "shares_objects":
            setattr(self, flag, getattr(self, flag) or any(getattr(source, flag) for source in sources))
        self.text_order = next((source.text_order for source in sources if source.text_order), None)

    @abc.abstractmethod
    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        """Fresh NumPy arrays for flat, valid int64 ids, which may repeat."""

    def unshared(self, batch: Tree) -> Tree:
        """What `read` gave, made safe to hand to users' code, which may change it."""
        return copy_ragged(batch, self.shares_objects) if self.returns_views else batch

    def as_input(self, rows: np.ndarray, hints: Hints) -> Tree:
        """Rows for users' code."""
        start = thread_time()
        batch = self.unshared(self.read(rows, hints))
        if hints.inputs is not None and not self.computes:
            hints.inputs.append(Cost(thread_time() - start, sum(map(size_in_bytes, jax.tree.leaves(batch)))))
        return batch

    def take(self, rows: np.ndarray) -> Tree:
        with self.threads() as threads:
            return self.unshared(self.read(np.asarray(rows, np.int64), Hints(threads)))

    def threads(self) -> Threads:
        """For reads that no iterator asked for."""
        return Threads.for_reading(self.remote)

    def read_each_once(self, rows: np.ndarray, hints: Hints) -> Tree:
        """`read`, for dear rows that often repeat. The repeats then share their objects."""
        ids, places = np.unique(rows, return_inverse=True)
        if 4 * len(ids) > 3 * len(rows):  # a few repeats cost less than another copy
            return self.read(rows, hints)
        return jax.tree.map(lambda leaf: take_rows(leaf, places), self.read(ids, hints))

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        """`length` consecutive rows from each of `starts`."""
        read = self.read_each_once if self.computes else self.read
        flat = read((starts[:, None] + np.arange(length)).ravel(), hints)
        return jax.tree.map(lambda leaf: leaf.reshape(len(starts), length, *leaf.shape[1:]), flat)

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        """A function that gives the row at an index of `rows`, once. Large rows are made only when asked for."""
        return unstack(self.as_input(rows, hints)).__getitem__

    def first_rows(self) -> np.ndarray:
        """The ids that a spec is learnt from."""
        return np.arange(min(len(self), PROBES))

    def row_id(self, row: Any) -> int:
        """The number to report for what stands as an id in `read`."""
        return int(row)

    def lengths(self) -> np.ndarray | None:
        """The length of each row of the first leaf, if that is known without reading them."""
        return None

    def end_to_end(self) -> "Reader | None":
        """If ragged rows are stored end to end, a reader with a row for each value, whose leaves are `Token`s."""
        return None

    def stored_values(self) -> "tuple[Reader, np.ndarray] | None":
        """An `end_to_end` reader with these rows' values, among others, and where each row's begin there, or -1."""
        if (tokens := self.end_to_end()) is None or (lengths := self.lengths()) is None:
            return None
        return tokens, offsets(lengths)[:-1]

    def column(self, name: str) -> "Reader":
        if not self.computes:
            check_column(name, self.spec)
        return Column(self, name)

    def select(self, names: Sequence[str]) -> "Reader":
        """The cheapest reader of dicts with at least these columns."""
        return self

    def together(self, views: Sequence[Any]) -> "Reader":
        """A reader of tuples, with a row from each of `views`, which have this reader's `kin`."""
        raise NotImplementedError

    def __getitem__(self, rows: Any) -> Any:
        return self.column(rows) if isinstance(rows, str) else super().__getitem__(rows)

    def inputs(self, start: int, stop: int) -> Iterable[Span]:
        """The rows of other readers that these rows are made from. For one row, exactly; for more, at least those."""
        return [Span(source, start, stop) for source in self.sources]

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        """All that decides these rows beside their `inputs`: plain values, arrays, `File`s and users' code."""
        return ()

    def check(self, start: int, stop: int, hints: Hints) -> None:
        """Raise if reading these rows as `hints` say would not fit this machine."""
        for reader, first, last in self.inputs(start, stop):
            reader.check(first, last, hints)

    def origin(self, row: int) -> str:
        row = range(len(self))[row]
        spans = list(self.inputs(row, row + 1))
        places = [
            reader.origin(start) + (f" to {reader.origin(stop - 1)}" if stop - start > 1 else "")
            for reader, start, stop in [span for span in spans if span.reader.has_files] or spans
        ]
        return "; ".join(dict.fromkeys(places)) or f"row {row}"

    @functools.cached_property
    def has_files(self) -> bool:
        """Whether `origin` says more than a row's number."""
        return (not self.sources and type(self).origin is not Reader.origin) or any(s.has_files for s in self.sources)

    @property
    def paths(self) -> list[str]:
        """The paths or URLs of the files that the rows come from, in order."""
        return list(dict.fromkeys(path for source in self.sources for path in source.paths))

    def walk(self) -> Iterator["Reader"]:
        """This reader, and all that its reads go through."""
        yield self
        for source in self.sources:
            yield from source.walk()


class Token(NamedTuple):
    """A value of a ragged row, and whether it is that row's first."""

    value: Any
    first: Any


class Mapped(Reader):
    """A source through one of jaxload's own functions, which works row by row and can be pickled."""

    def __init__(self, source: Reader, fn: Callable[[Tree], Tree], spec: Tree = None) -> None:
        super().__init__(source)
        self._fn, self._spec = fn, spec

    def __len__(self) -> int:
        return len(self.sources[0])

    @functools.cached_property
    def spec(self) -> Tree:
        """`fn` must also work on a spec, unless one was given."""
        return self._fn(self.sources[0].spec) if self._spec is None else self._spec

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self._fn(self.sources[0].read(rows, hints))

    def runs(self, starts: np.ndarray, length: int, hints: Hints) -> Tree:
        return self._fn(self.sources[0].runs(starts, length, hints))


class Column(Mapped):
    """One column of a source, which is its `kin`."""

    def __init__(self, whole: Reader, name: str) -> None:
        super().__init__(whole.select([name]), functools.partial(pick, name))
        self.kin, self.name = whole, name

    def together(self, views: Sequence[Any]) -> Reader:
        names = tuple(view.name for view in views)
        return Mapped(self.kin.select(list(dict.fromkeys(names))), functools.partial(_pick_all, names))

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [self.name]


def _pick_all(names: Sequence[str], batch: Tree) -> tuple[Tree, ...]:
    """A column that is named twice is copied, since users' code may change one."""
    columns = tuple([pick(name, batch) for name in names])
    return columns if len(set(names)) == len(names) else snapshot(columns)
