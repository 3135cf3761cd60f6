"""Ragged leaves made dense."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._checks import checked_int
from jaxload._hints import Hints
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec, is_text
from jaxload._views.documents import checked_filling, padded, settled
from jaxload._views.mixing import Mix, viewed


class Padded(Reader):
    """Some leaves padded along their first axis. A leaf's name is its keys, joined by dots."""

    def __init__(self, source: Reader, lengths: int | Mapping[str, int], value: Any) -> None:
        super().__init__(source)
        paths, structure = jax.tree.flatten_with_path(source.spec)
        leaves = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}
        if not isinstance(lengths, Mapping):
            lengths = {name: lengths for name, leaf in leaves.items() if leaf.ragged}
        for name in [*lengths, *(value if isinstance(value, Mapping) else ())]:
            if (
                name not in lengths
                or name not in leaves
                or not leaves[name].shape
                or is_text(np.dtype(leaves[name].dtype))
            ):
                raise ValueError(f"pad needs a length and arrays of numbers for {name!r}, but the leaves are {leaves}.")
        self._plans: list[Any] = []
        for name, leaf in leaves.items():
            own = value.get(name, 0) if isinstance(value, Mapping) else value
            length = checked_int("pad's length", lengths[name], 1) if name in lengths else None
            self._plans.append(
                length and (name, settled(leaf), length, checked_filling(own, settled(leaf), _shown(name)))
            )
        self.spec = structure.unflatten(  # type: ignore[assignment]
            LeafSpec((plan[2], *plan[1]._inner), plan[1].dtype) if plan else leaf
            for plan, leaf in zip(self._plans, leaves.values())
        )

    def __len__(self) -> int:
        return len(self.sources[0])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        columns, structure = jax.tree.flatten(self.sources[0].read(rows, hints))
        for index, plan in enumerate(self._plans):
            if plan:
                name, leaf, length, filling = plan
                lengths = np.fromiter(map(len, columns[index]), np.int64, len(rows))
                if lengths.max(initial=0) > length:
                    raise ValueError(
                        f"{_shown(name)} has {lengths.max()} values at {self.origin(rows[lengths.argmax()])}, "
                        f"and pad was given {length}. Pass a larger length, or cut the rows with map_rows."
                    )
                columns[index] = padded(columns[index].tolist(), lengths, length, leaf, _shown(name), filling)
        return structure.unflatten(columns)

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [repr(self._plans)]


def _shown(name: str) -> str:
    return repr(name) if name else "data"


@overload
def pad(data: Mix, lengths: int | Mapping[str, int], value: Any = 0) -> Mix: ...
@overload
def pad(data: Tree, lengths: int | Mapping[str, int], value: Any = 0) -> Source: ...
def pad(data: Tree, lengths: int | Mapping[str, int], value: Any = 0) -> Source | Mix:
    """View `data` with ragged leaves padded along their first axis: those that `lengths` names, or all to one length.

    `value` is the padding, or a dict of it by name. A longer row is an error.

    Examples:
        >>> rows = jaxload.from_rows([{"boxes": [1, 2]}, {"boxes": [3]}], ragged=True)
        >>> jaxload.pad(rows, {"boxes": 3}, value=-1)[:]["boxes"].tolist()
        [[1, 2, -1], [3, -1, -1]]
    """
    return viewed(data, lambda source: Padded(source, lengths, value))
