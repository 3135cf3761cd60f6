"""Files of raw tokens."""

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxload._faults import DamagedFile
from jaxload._formats import megatron, npy
from jaxload._source.source import Source
from jaxload._source.stored import Part, StoredArray
from jaxload._storage.files import File, codec_of, for_each_file
from jaxload._storage.listing import Storage
from jaxload._storage.paths import Paths

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the first two of the 256 int32 of its header
_LLM_C_HEADER = 1024
_CONTAINERS = {
    "a zip archive, as torch.save and np.savez write": rb"PK\x03\x04",
    "Parquet": rb"PAR1",
    "HDF5": rb"\x89HDF\r\n",
    "an Arrow file": rb"ARROW1",
    "an Arrow stream": rb"\xff{4}..\0\0[\x04-\x20]\0\0\0",
    "a pickle": rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](c[a-z_.]+\n|[\]}]q\0)",
    "safetensors": rb'.{4}\0{4}\{"',
    "a tar archive": rb".{257}ustar",
    "a Megatron index": re.escape(megatron.MAGIC),
    "an llm.c file that holds no plain tokens": rb"[\x00-\xff][\xd0-\xe0]\x34\x01[\x01-\x09]\0\0\0.{120}\0{128}",
}


def _part(file: File, dtype: np.dtype | None, index: File | None) -> Part:
    """The tokens of a file that may say what it holds, by a header or by an `index` beside it."""
    head, stated, offset, says = file.read(0, 512), None, 0, "its header"
    if head.startswith(npy.MAGIC):
        with file.open(2**9) as stream:
            header = npy.read_header(stream, file.size, file.name)
        if header.dtype.kind not in "iu" or len(header.shape) != 1 or (dtype is not None and dtype != header.dtype):
            raise ValueError(
                f"{file.name} is a .npy of {header.dtype}{list(header.shape)}, not flat "
                f"{'integers' if dtype is None else dtype}. Use from_npy."
            )
        stated, offset = header.dtype, header.offset
    elif len(head) >= 12 and (kind := struct.unpack_from("<2i", head)) in _LLM_C:
        stated, offset, count = np.dtype(_LLM_C[kind]), _LLM_C_HEADER, struct.unpack_from("<I", head, 8)[0]
        if file.size != offset + count * stated.itemsize:
            raise DamagedFile(
                f"{file.name} claims {count} tokens of {stated}, and has {file.size} bytes. Copy it again."
            )
    elif index and (indexed := megatron.read_head(index)):
        stated, says = indexed.dtype, index.name
    elif codec_of(head) or file.unpacked() is not file:
        raise ValueError(f"{file.name} is compressed, not raw tokens. Unpack it first.")
    else:
        for name, signature in _CONTAINERS.items():
            if re.match(signature, head, re.DOTALL):
                raise ValueError(f"{file.name} is {name}, not raw tokens. Read it with that format's own function.")
        if dtype is not None and dtype.itemsize > 1 and len(head) >= 64 and re.fullmatch(rb"[\t\n\r -~]+", head):
            raise ValueError(f"{file.name} is text, not raw tokens: it begins {head[:40]!r}. Check the download.")
    if stated is not None and dtype is not None and stated != dtype:
        raise ValueError(f"{file.name} holds {stated}, as {says} says, not {dtype}. Leave dtype out.")
    if (dtype := dtype if stated is None else stated) is None:
        raise TypeError(
            f"{file.name} does not say what it holds. Pass the dtype that it was written in, such as uint16."
        )
    if (file.size - offset) % dtype.itemsize:
        raise ValueError(
            f"{file.name} has {file.size} bytes, no whole number of {dtype}. Check dtype, or copy it again."
        )
    return Part(file, offset, (file.size - offset) // dtype.itemsize, dtype)


class Tokens(StoredArray):
    """An int32 for each token."""

    unit = ("token", 0)


def from_tokens(
    path: Paths, dtype: DTypeLike | None = None, *, storage_options: dict[str, Any] | None = None
) -> Source:
    """Read files of raw integers as one int32 row for each token. `windows` cuts them into sequences.

    Files that state their `dtype` need none: `.npy` files, llm.c's shards, and Megatron's `.bin` beside its `.idx`.

    Examples:
        >>> np.arange(6, dtype=np.uint16).tofile("tokens.bin")
        >>> jaxload.windows(jaxload.from_tokens("tokens.bin", np.uint16), 3)[1]
        array([3, 4, 5], dtype=int32)
    """
    given = None if dtype is None else np.dtype(dtype)
    if given is not None and given.kind not in "iu":
        raise TypeError(f"dtype must be the integer type that the tokens were written in, such as uint16; not {given}.")
    storage = Storage(storage_options)
    files = storage.data_files(listing := storage.list(path, one_kind=True))

    def part(file: File) -> Part:
        beside = file.path.removesuffix(".bin") + ".idx"
        try:
            index = storage.files([beside])[0] if file.path.endswith(".bin") else None
        except (FileNotFoundError, PermissionError):  # a bucket that cannot be listed forbids what it lacks
            index = None
        return _part(file, given, index)

    return Tokens(for_each_file(part, files), (), np.dtype(np.int32), listing)
