"""Sources whose rows come from users' code."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._faults import is_bad_row
from jaxload._hints import Hints
from jaxload._source.batches import Columns, row_spec
from jaxload._source.reader import Reader
from jaxload._source.spec import learn
from jaxload._threads import Threads, users_lock

_SHARED = contextlib.nullcontext()


def turn(hints: Hints) -> Any:
    """The context in which a user's object is called, and its result copied."""
    return users_lock() if hints.exclusive else _SHARED


def known_spec(reader: Reader) -> Tree:
    """The reader's spec, or None where its first rows cannot be read, as when they lie on another host's disk."""
    if "unreadable" not in vars(reader):
        try:
            return reader.spec
        except Exception as error:
            if is_bad_row(error):  # a fault of the storage may pass
                vars(reader)["unreadable"] = True
    return None


class Computed(Reader):
    """A source that learns its spec from row 0, and holds every row to it.

    Attributes:
        remedy: Ends the error about a row that does not fit.
    """

    computes = True
    remedy = ""

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        """The spec that the first of `rows` suggests. Code that takes batches is given them all."""
        raise NotImplementedError

    @functools.cached_property
    def spec(self) -> Tree:
        rows = self.first_rows()
        return learn(len(rows), lambda index: self.describe(rows[index : index + 1], Hints(Threads(0))))

    def columns(self, rows: np.ndarray, hints: Hints) -> Columns:
        """An empty batch for `rows`. Without a spec, a batch can only be held to its own first row."""
        spec = known_spec(self) if len(rows) else self.spec
        spec = self.describe(rows[: hints.batch], hints) if spec is None else spec
        return Columns(spec, len(rows), lambda index: self.origin(rows[index]), self.remedy)


class MapRows(Computed):
    """A function of each row. Rows are taken one by one, so only those being worked on are held at full size."""

    remedy = "For sizes that differ, pass ragged=True."

    def __init__(self, source: Reader, fn: Callable[..., Tree], ragged: bool, name: str) -> None:
        super().__init__(source)
        self.fn, self._ragged, self._name, self.returns_views = fn, ragged, name, False

    def __len__(self) -> int:
        return len(self.sources[0])

    def first_rows(self) -> np.ndarray:
        return self.sources[0].first_rows()

    def row_id(self, row: Any) -> int:
        return self.sources[0].row_id(row)

    def origin(self, row: int) -> str:
        return self.sources[0].origin(row)

    def results(self, rows: np.ndarray, hints: Hints, rngs: Sequence[Any] | None = None) -> Any:
        """A function from an index of `rows` to `fn(example)`, or with `rngs` to `fn(rngs[index], example)`."""
        example, fn = self.sources[0].examples(rows, hints), self.fn

        def result(index: int) -> Tree:
            given = example(index)
            try:
                return fn(given) if rngs is None else fn(rngs[index], given)
            except Exception as error:
                if (blamed := self.blame(error, rows[index])) is error:
                    raise
                raise blamed from error.__cause__

        return result

    def blame(self, error: Exception, row: int) -> Exception:
        """An error of the function's, saying which row it was given."""
        error.add_note(f"Raised by {self._name} for {self.origin(row)}.")
        return error

    def describe(self, rows: np.ndarray, hints: Hints) -> Tree:
        return row_spec(self.results(rows[:1], hints)(0), self._ragged, f"The result of {self._name}")

    def read(self, rows: np.ndarray, hints: Hints, rngs: Sequence[Any] | None = None) -> Tree:
        columns, result = self.columns(rows, hints), self.results(rows, hints, rngs)
        hints.threads.map(lambda index: columns.put_row(index, result(index)), range(len(rows)))
        return columns.batch

    def examples(self, rows: np.ndarray, hints: Hints) -> Callable[[int], Tree]:
        result = self.results(rows, hints)

        def example(index: int) -> Tree:
            columns = self.columns(rows[index : index + 1], hints)
            columns.put_row(0, result(index))
            return jax.tree.map(lambda leaf: leaf[0], columns.batch)

        return example

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return Code(self.fn), self._ragged


class Code:
    """Marks users' code among a reader's facts. An `opaque` object holds the data itself, in a way of its own."""

    def __init__(self, code: Any, opaque: bool = False) -> None:
        self.code, self.opaque = code, opaque


def codes_in(source: Reader) -> list[Code]:
    """All the users' code that reading `source` runs, as its fingerprint names it. `walk` would join columns."""
    own = [fact for fact in source.facts(0, 0) if isinstance(fact, Code)] if source.computes else []
    return own + [code for each in source.sources for code in codes_in(each)]


def slices(count: int, step: int) -> Sequence[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]
