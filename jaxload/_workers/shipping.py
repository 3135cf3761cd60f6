"""Sending Python objects between processes, with their large arrays in shared memory."""

import contextlib
import io
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from jaxload._buffers import empty
from jaxload._checks import on_first_use
from jaxload._source.arrays import map_again, mapped_view
from jaxload._storage.files import write_at

cloudpickle = on_first_use("cloudpickle", "workers")
descriptors = on_first_use("multiprocessing.reduction", "workers")

_LARGE = 2**14  # bytes from which an array is not put into the pickle itself


def shared_file() -> IO[bytes]:
    """Memory that another process can reach by its descriptor. It has no name, so it goes with the last of them.

    It does not count against `/dev/shm`, which containers keep small.
    """
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxload"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class Parcel(NamedTuple):
    """A pickle whose large buffers lie in a shared file, each at a start and with a size."""

    data: bytes
    buffers: list[tuple[int, int]]


def _packed(dump: Callable[[Callable[[Any], bool]], bytes], file: int) -> Parcel:
    buffers: list[tuple[int, int]] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) < _LARGE:
            return True
        write_at(file, data, start := -(-sum(buffers[-1]) // 64) * 64 if buffers else 0)
        buffers.append((start, len(data)))
        return False

    return Parcel(dump(in_band), buffers)


def pack(value: Any, file: int) -> Parcel:
    """For plain data, such as a batch."""
    try:
        return _packed(lambda in_band: pickle.dumps(value, 5, buffer_callback=in_band), file)
    except (pickle.PicklingError, AttributeError):  # a class of the user's script or notebook
        return _packed(lambda in_band: cloudpickle.dumps(value, 5, buffer_callback=in_band), file)


def unpack(parcel: Parcel, file: int) -> Any:
    """The value, in memory of its own."""
    buffers = [empty((size,), np.dtype(np.uint8)) for _, size in parcel.buffers]
    for buffer, (start, size) in zip(buffers, parcel.buffers):
        done = 0
        while done < size:
            done += os.preadv(file, [buffer.data[done:]], start + done)
    return pickle.loads(parcel.data, buffers=buffers)


def pack_code(value: Any, file: int, stand_in: Callable[[Any], Any]) -> Parcel:
    """For users' code and all that it holds. `stand_in(thing)` may give `__reduce__`'s result for any part."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, thing: Any) -> Any:
            return stand_in(thing) or _as_shared(thing) or super().reducer_override(thing)

    def dump(in_band: Callable[[Any], bool]) -> bytes:
        Pickler(stream := io.BytesIO(), 5, buffer_callback=in_band).dump(value)
        return stream.getvalue()

    return _packed(dump, file)


def map_code(parcel: Parcel, file: int) -> Any:
    """The value, with its arrays still in the shared file. A process that writes to one gets that page for itself."""
    memory = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY) if parcel.buffers else b"")
    return pickle.loads(parcel.data, buffers=[memory[start : start + size] for start, size in parcel.buffers])


def rebuildable(error: BaseException) -> BaseException:
    """`error`, or if a pickle cannot bring it back, one of its nearest built-in kind."""
    try:
        pickle.loads(cloudpickle.dumps(error))
        return error
    except Exception:
        kinds = (kind for kind in (OSError, ValueError, TypeError, LookupError) if isinstance(error, kind))
        plain = next(kinds, RuntimeError)(f"{type(error).__name__}: {error}")
        plain.__notes__ = list(getattr(error, "__notes__", ()))
        return plain


def _as_shared(thing: Any) -> Any:
    """Arrays that would otherwise be copied into the pickle, and so into every worker."""
    if isinstance(thing, np.ndarray) and thing.nbytes >= _LARGE and type(thing) in (np.ndarray, np.memmap):
        if mapping := mapped_view(thing):
            return map_again, mapping
        if not (thing.flags.forc or thing.dtype.hasobject):
            return np.asarray, (np.ascontiguousarray(thing),)
    elif (torch := sys.modules.get("torch")) and type(thing) is torch.Tensor:
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot view every tensor
            return torch.from_numpy, (thing.numpy(),)
    return None
