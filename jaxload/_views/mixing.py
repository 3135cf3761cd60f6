"""Several datasets as one: end to end, or drawn from in proportion."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from jaxload._arrays import Tree
from jaxload._checks import checked_int
from jaxload._order.keys import Key
from jaxload._order.mixture import MixedRun, Schedule
from jaxload._order.run import Run
from jaxload._source.concat import joined, shallow
from jaxload._source.data import as_reader
from jaxload._source.reader import Reader
from jaxload._source.source import Source

type Weights = ArrayLike | Mapping[str, float]


def concat(datas: Sequence[Tree]) -> Source:
    """View several datasets, one after another, as one.

    Examples:
        >>> jaxload.concat([range(2), range(10, 12)])[:]
        array([ 0,  1, 10, 11])
    """
    if not isinstance(datas, list | tuple) or not datas:
        raise TypeError(f"concat takes a non-empty list of datasets, not {datas!r:.80}.")
    parts = [(part, f"part {index}") for index, data in enumerate(datas) for part in shallow(as_reader(data))]
    return joined(*zip(*parts))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, repr=False)
class Mix:
    """What `mix` returns: data for `step_iter`, with no length and no epochs. Its row ids number the sets end to end.

    Attributes:
        names: The sets' names, sorted, or None if they came as a list.
    """

    _source: Reader
    _sizes: list[int]
    _schedule: Schedule
    names: list[str] | None
    remedy: ClassVar = "A mix has no epochs: pass it whole to step_iter, and apply other views to its sets."

    @property
    def spec(self) -> Tree:
        """As `Source.spec`."""
        return self._source.spec

    def origin(self, row: int) -> str:
        """Where a row from `Batches.rows_at` lies."""
        return self._source.origin(row)

    def drawn(self, rows: int) -> Any:
        """How many of the run's first `rows` rows come from each set: a dict by name, or else a list.

        Examples:
            >>> jaxload.mix({"web": range(9), "code": range(5)}, {"web": 3, "code": 1}).drawn(100)
            {'code': 25, 'web': 75}
        """
        counts = self._schedule.drawn(checked_int("rows", rows))
        return counts if self.names is None else dict(zip(self.names, counts))

    def __repr__(self) -> str:
        sizes = self._sizes if self.names is None else dict(zip(self.names, self._sizes))
        return f"<Mix of {len(self._sizes)} sets, with rows {sizes!s:.500}>"


def mix(datas: Sequence[Tree] | Mapping[str, Tree], weights: Weights | Mapping[int, Weights]) -> Mix:
    """Draw from several datasets in proportion to `weights`, for `step_iter`. Each goes through its own epochs.

    `datas` is a dict by name, or a list, and so is `weights`. That may also be a schedule, `{rows drawn: weights}`.
    With names, a set's order does not depend on the others, and a set that a phase leaves out has weight 0 in it.

    Examples:
        >>> mixed = jaxload.mix({"web": np.zeros(10, int), "code": np.ones(1000, int)}, {"web": 3, "code": 1})
        >>> int(next(jaxload.step_iter(key, mixed, 100)).sum())
        25
    """
    named = isinstance(datas, Mapping)
    if not datas or not (all(isinstance(name, str) for name in datas) if named else isinstance(datas, list | tuple)):
        raise TypeError(f"mix takes a non-empty list of datasets, or a dict of them by name, not {datas!r:.80}.")
    keys: list[Any] = sorted(datas) if named else list(range(len(datas)))
    sets = [as_reader(datas[key]) for key in keys]
    if 0 in (sizes := list(map(len, sets))):
        raise ValueError(
            f"Set {keys[sizes.index(0)]!r} of the mix has no rows. Check its path or filter, or leave it out."
        )
    scheduled = isinstance(weights, Mapping) and not any(isinstance(start, str) for start in weights)
    phases: Any = weights if scheduled else {0: weights}
    schedule = Schedule({start: _listed(each, keys, named) for start, each in phases.items()}, len(sets))
    return Mix(joined(sets, [f"set {key!r}" for key in keys]), sizes, schedule, keys if named else None)


def _listed(weights: Any, keys: list[Any], named: bool) -> Any:
    if isinstance(weights, Mapping) != named:
        kind = "a dict by name" if named else "a list"
        raise TypeError(f"The mix's sets are {kind}, so its weights must be too, not {weights!r:.80}.")
    if named and (unknown := weights.keys() - set(keys)):
        raise ValueError(f"mix has a weight for {unknown.pop()!r}, which is not among its sets, {keys!s:.500}.")
    return [weights.get(key, 0) for key in keys] if named else weights


def viewed(data: Tree, view: Callable[[Reader], Reader]) -> Any:
    """A view that keeps the rows in their places, of data or of a mix."""
    return dataclasses.replace(data, _source=view(data._source)) if isinstance(data, Mix) else view(as_reader(data))


def endless(data: Tree) -> tuple[Reader, Callable[[Key | None, Any], Run]]:
    """The reader of data or of a mix, and a function from a key and a shuffle to its run."""
    if isinstance(data, Mix):
        return data._source, lambda key, shuffle: MixedRun(key, shuffle, data._sizes, data._schedule, data.names)
    reader = as_reader(data)
    return reader, lambda key, shuffle: Run(key, shuffle, len(reader))
