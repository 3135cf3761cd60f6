"""Everything that happens to a request on the host. This is what a worker process runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.random import SFC64, Generator
from numpy.random.bit_generator import ISeedSequence

from jaxload._arrays import Tree, objects
from jaxload._faults import is_bad_row
from jaxload._hints import Cost, Hints
from jaxload._source.batches import row_spec
from jaxload._source.computed import MapRows, known_spec
from jaxload._source.concat import learn_parts
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec, column_spec, empty_row, value_spec
from jaxload._threads import Threads
from jaxload._views.documents import pad_ragged
from jaxload._workers.shipping import rebuildable

_ANY_KEY = np.array([[1, 2]], np.uint32)


class BadRow(NamedTuple):
    """A row that could not be decoded or transformed: its id, where it lies, and the error."""

    row: int
    origin: str
    cause: BaseException

    def __reduce__(self) -> Any:
        return BadRow, (self.row, self.origin, rebuildable(self.cause))


class Job(NamedTuple):
    """What a loader needs of a request: flat `rows` and their `keys`, in batches of `batch`."""

    rows: Any
    keys: np.ndarray | None
    batch: int
    width: int | None
    epoch: Any


class Loaded(NamedTuple):
    """A job's rows, the bad ones by their places among them, and the cost of the `inputs` for users' code."""

    batch: Tree
    bad: dict[int, BadRow]
    inputs: Sequence[Cost] = ()


class HostTransform(MapRows):
    """`fn(rng, example)`. With `extremes`, rows and their lengths, a leaf whose length follows the row's is ragged."""

    remedy = "Make host_transform return the same leaves, shapes and dtypes for every example."

    def __init__(self, source: Reader, fn: Callable[..., Tree], keyed: bool, extremes: dict[int, int] | None) -> None:
        super().__init__(source, fn, False, "host_transform")
        self._keyed, self._extremes = keyed, extremes

    def _sample(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self.results(rows[:1], hints, _generators(_ANY_KEY if self._keyed else None, 1))(0)

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        spec = row_spec(sample := self._sample(rows, hints), False, "The result of host_transform")
        leaves, structure = jax.tree.flatten(spec)
        for row, length in (self._extremes or {}).items():
            try:
                others = structure.flatten_up_to(self._sample(np.array([row]), hints))
            except Exception:  # its own turn will tell
                continue
            for index, (leaf, first, other) in enumerate(zip(leaves, structure.flatten_up_to(sample), others)):
                follows = len(self._extremes or ()) == 1 and leaf.shape[:1] == (length,)  # all rows have one length
                if leaf.shape and leaf.dtype != object and (follows or len(other) != leaf.shape[0]):
                    leaves[index] = value_spec(other if len(other) else first, ragged=True)
        return structure.unflatten(leaves)

    def transformed(self, rows: np.ndarray, keys: np.ndarray | None, hints: Hints) -> Tree:
        return self.read(rows, hints, _generators(keys, len(rows)))


def _generators(keys: np.ndarray | None, count: int) -> Sequence[Generator | None]:
    """One for each of `count` rows. Making them together is quicker than making each between two calls."""
    if keys is None:
        return [None] * count
    words = keys.view("<u8") * np.array([1, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)
    return list(map(Generator, map(SFC64, map(_Seed, words))))  # type: ignore[arg-type]


class _Seed(ISeedSequence):
    """Words that are random already. NumPy's `SeedSequence` would take longer to hash them than most transforms."""

    def __init__(self, words: np.ndarray) -> None:
        self.words = words

    def generate_state(self, count: int, dtype: Any = None) -> np.ndarray:
        return self.words


class Loader:
    """Reads jobs from `source`, as `hints` say. If `tolerant`, a bad row becomes zeros and is reported."""

    def __init__(self, source: Reader, hints: Hints, tolerant: bool) -> None:
        self.source, self._hints, self._tolerant = source, hints[1:], tolerant
        self._transforms = isinstance(source, HostTransform)
        self._unlearnt = source.computes

    def __call__(self, job: Job | None, threads: Threads) -> Any:
        """A job as `Loaded`. For None, the spec of its rows."""
        if self._unlearnt:
            self._unlearnt = False
            learn_parts(self.source, threads)
        if job is None:
            return self.source.spec
        exclusive, _, block, window, share, reach, run, empty, _ = self._hints
        hints = Hints(threads, exclusive, job.batch, block, window, share, reach, (run, job.epoch), empty, [])
        pieces = (
            self._salvaged(job.rows, job.keys, hints) if self._tolerant else [self._read(job.rows, job.keys, hints)]
        )
        loaded = Loaded(pieces[0], {}) if len(pieces) == 1 and type(pieces[0]) is not BadRow else self._joined(pieces)
        batch = loaded.batch if job.width is None else pad_ragged(loaded.batch, self._spec(pieces), job.width)
        return Loaded(self.source.unshared(batch), loaded.bad, hints.inputs or ())

    def _read(self, rows: Any, keys: np.ndarray | None, hints: Hints) -> Tree:
        return self.source.transformed(rows, keys, hints) if self._transforms else self.source.read(rows, hints)  # type: ignore

    def _salvaged(self, rows: np.ndarray, keys: np.ndarray | None, hints: Hints) -> list[Any]:
        """Runs of good rows, and `BadRow`s between them. Halving finds those, so no source needs to know of this."""
        try:
            return [self._read(rows, keys, hints)]
        except Exception as error:
            if not is_bad_row(error):
                raise
            if len(rows) == 1:
                return [BadRow(self.source.row_id(rows[0]), self.source.origin(rows[0]), _without_frames(error))]
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        return [
            piece
            for half in halves
            for piece in self._salvaged(rows[half], keys if keys is None else keys[half], hints)
        ]

    def _spec(self, pieces: Sequence[Any]) -> Tree:
        if (spec := known_spec(self.source)) is not None:
            return spec
        good = [piece for piece in pieces if type(piece) is not BadRow]
        if not good:
            raise pieces[0].cause
        return jax.tree.map(column_spec, good[0])

    def _joined(self, pieces: list[Any]) -> Loaded:
        blank, bad, place = jax.tree.map(_zeros, self._spec(pieces)), dict[int, BadRow](), 0
        for piece in pieces:
            bad |= {place: piece} if type(piece) is BadRow else {}
            place += 1 if type(piece) is BadRow else len(jax.tree.leaves(piece)[0])
        trees = [blank if type(piece) is BadRow else piece for piece in pieces]
        return Loaded(jax.tree.map(lambda *parts: np.concatenate(parts), *trees), bad)


def _zeros(leaf: LeafSpec) -> np.ndarray:
    """One row of zeros, or an empty one. Among Python values, None."""
    if leaf.ragged:
        return objects([empty_row(leaf)])
    return np.full((1, *leaf.shape), None) if leaf.dtype == object else np.zeros((1, *leaf.shape), leaf.dtype)


def _without_frames(error: BaseException) -> BaseException:
    """An error that is kept for the whole run must not keep a batch's memory too."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return error
