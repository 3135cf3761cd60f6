"""Small files in the formats that have no writer in the standard library."""

import importlib.util
import io
import struct
import tarfile

import google_crc32c
import numpy as np
import pytest

HAS_ARRAY_RECORD = importlib.util.find_spec("array_record") is not None


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(path, records):
    heads = [struct.pack("<Q", len(record)) for record in records]
    path.write_bytes(b"".join(head + checksum(head) + data + checksum(data) for head, data in zip(heads, records)))
    return path


def array_record(path, records, options="group_size:1"):
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def megatron(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths, code = np.int32(list(map(len, sequences))), {"uint16": 8, "int32": 4}[np.dtype(dtype).name]
    starts = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)])
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    prefix.with_suffix(".idx").write_bytes(head + lengths.tobytes() + starts.tobytes() + bounds.tobytes())
    np.concatenate(sequences).tofile(prefix.with_suffix(".bin"))
    return prefix
