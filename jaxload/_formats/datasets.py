"""`from_rows`."""

import sys
from typing import Any

from jaxload._source.data import as_reader
from jaxload._source.rows import Rows
from jaxload._source.source import Source


def from_rows(dataset: Any, *, ragged: bool = False) -> Source:
    """Read anything with `len` and `[i]`: a PyTorch `Dataset`, a Grain source, a list.

    Row 0 fixes each leaf's shape and dtype. With `ragged=True`, every leaf that is not a scalar comes as an array of
    objects, one array for each row. The dataset is called by one thread at a time, unless you pass `threads`.

    Examples:
        >>> jaxload.from_rows([{"x": 1}, {"x": 2}, {"x": 3}])[[2, 0]]
        {'x': array([3, 1])}
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str | dict):
        raise TypeError(f"from_rows needs len and [i], not a {type(dataset).__name__}. For streams, see stream_iter.")
    if hasattr(dataset, "get_columns") or (hasattr(dataset, "iloc") and dataset.ndim > 1):
        raise TypeError("A DataFrame's rows lose their columns' types. Pass jaxload.from_arrow(frame).")
    if type(dataset) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None) and not ragged:
        return as_reader(dataset.tensors)  # the same rows, a batch at a time
    return Rows(dataset, ragged)
