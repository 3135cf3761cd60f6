"""HDF5 datasets that are compressed with gzip. HDF5 would unpack them under its lock, on one core."""

import contextlib
import itertools
import math
import sys
import zlib
from typing import Any

import numpy as np

from jaxload._arrays import groups
from jaxload._buffers import empty
from jaxload._threads import Threads

_LEAST_BYTES = 2**15  # of a chunk; for a smaller one, Python's calls cost more than other cores gain


def is_deflated(dataset: Any) -> bool:
    """Whether its chunks are NumPy's own numbers, with gzip and perhaps HDF5's shuffle as their only filters."""
    h5py, dtype = sys.modules["h5py"], dataset.dtype
    if dataset.compression != "gzip" or dtype.kind not in "iuf":
        return False
    made = dataset.id.get_create_plist()
    filters = [made.get_filter(index)[0] for index in range(made.get_nfilters())]
    return (
        filters in ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])
        and dataset.id.get_type() == h5py.h5t.py_create(dtype)
        and math.prod(dataset.chunks) * dtype.itemsize >= _LEAST_BYTES
    )


class Deflated:
    """Such a dataset, whose chunks are unpacked by any thread."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._id, self._dtype, self._chunk = dataset, dataset.id, dataset.dtype, dataset.chunks
        self._shuffled = dataset.shuffle and self._dtype.itemsize > 1
        self._bytes = math.prod(self._chunk) * self._dtype.itemsize
        # Before h5py 3.16, `read_direct_chunk` does not take the library's lock itself.
        self._lock = getattr(sys.modules["h5py"].h5d, "phil", contextlib.nullcontext())

    def rows(self, ids: np.ndarray, threads: Threads) -> np.ndarray:
        """For sorted, distinct `ids` that the dataset has."""
        shape, height = self._dataset.shape[1:], self._chunk[0]
        result, places = empty((len(ids), *shape), self._dtype), np.arange(len(ids))
        bands = [  # the chunks that share their rows: where they start, where those go, and which are wanted
            (band * height, result[_as_slice(places[mine])], _as_slice(ids[mine] - band * height))
            for band, mine in groups(ids // height)
        ]
        corners = list(itertools.product(*map(range, itertools.repeat(0), shape, self._chunk[1:])))

        def fill(index: int) -> None:
            (start, rows, within), corner = bands[index // len(corners)], corners[index % len(corners)]
            tile = rows[:, *[slice(at, at + size) for at, size in zip(corner, self._chunk[1:])]]
            tile[...] = self._unpacked((start, *corner))[within, *map(slice, tile.shape[1:])]

        threads.map(fill, range(len(bands) * len(corners)))
        return result

    def _unpacked(self, corner: tuple[int, ...]) -> np.ndarray:
        try:
            with self._lock:  # without `out`, h5py asks for memory of any size if no chunk has been written
                skipped, packed = self._id.read_direct_chunk(corner, out=np.empty(self._bytes, np.uint8))
            if not skipped:
                memory = np.frombuffer(zlib.decompress(packed, bufsize=self._bytes), np.uint8)
                if self._shuffled:
                    memory = np.stack(list(memory.reshape(self._dtype.itemsize, -1)), axis=1)
                return memory.view(self._dtype).reshape(self._chunk)
        except (OSError, RuntimeError, ValueError, zlib.error):
            pass
        # It is unwritten, uncompressed or damaged, and HDF5 knows what each of those means.
        return self._dataset[*[slice(at, at + size) for at, size in zip(corner, self._chunk)]]


def _as_slice(ids: np.ndarray) -> slice | np.ndarray:
    """Sorted, distinct ids as an index that copies nothing, if they have no gap."""
    first, last = ids.item(0), ids.item(-1)
    return slice(first, last + 1) if last - first < len(ids) else ids
