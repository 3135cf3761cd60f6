"""Datasets whose chunks jaxload unpacks itself. h5py says what each should hold."""

import zlib

import numpy as np
import pytest
from helpers import assert_serves

import jaxload
from jaxload._source.deflated import is_deflated

h5py = pytest.importorskip("h5py")


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        yield file


def assert_rows(stored, rows):
    got = jaxload.subset(stored, np.arange(len(stored)))[rows]
    np.testing.assert_array_equal(got, stored[:][rows], strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_any_tiling_and_any_rows(key, file, seed):
    rng, dtype = np.random.default_rng(seed), ["u1", ">i2", "f2", "<f4", ">f8", "i8"][seed % 6]
    shape, chunks = [
        ((70_001,), (33_000,)),
        ((700, 250), (300, 120)),
        ((9, 3, 200, 190), (1, 1, 190, 180)),
        ((90, 40, 50, 3), (70, 16, 30, 1)),
    ][seed // 3]
    values = rng.integers(0, 100, shape).astype(dtype)
    stored = file.create_dataset("x", data=values, chunks=chunks, compression="gzip", shuffle=seed % 2 == 1)
    assert is_deflated(stored)
    for rows in [], [0], [len(values) - 1], np.arange(3, 8), rng.integers(0, len(values), 40):
        assert_rows(stored, np.array(rows, int))
    for shuffle in True, False:
        (batch,) = jaxload.epoch_iter(key, stored, len(values), epoch=0, shuffle=shuffle)
        (wanted,) = jaxload.epoch_iter(key, values, len(values), epoch=0, shuffle=shuffle)
        np.testing.assert_array_equal(batch, wanted, strict=True)


def test_chunks_that_are_unwritten_unflushed_or_not_compressed(file):
    stored = file.create_dataset("x", (9, 2**15), "u1", chunks=(2, 2**14), compression="gzip", fillvalue=7)
    assert is_deflated(stored)
    assert_rows(stored, np.arange(9))
    noise = np.random.default_rng(0).integers(0, 256, (2, 2**15), np.uint8)
    stored[1], stored[4:6] = 3, noise
    lookalike = zlib.compress(bytes(2**15)).ljust(2**15, b"\0")
    stored.id.write_direct_chunk((6, 0), lookalike, filter_mask=1)
    file.flush()
    stored[0, 5] = 9
    assert_rows(stored, np.arange(9))


@pytest.mark.parametrize("kind", ["checksum", "scaled", "12 bits"])
def test_other_encodings_are_left_to_hdf5(file, kind):
    narrow = h5py.h5t.STD_I16LE.copy()
    narrow.set_precision(12)
    options = {"checksum": {"fletcher32": True}, "scaled": {"scaleoffset": 0}, "12 bits": {}}[kind]
    dtype = h5py.Datatype(narrow) if kind == "12 bits" else "i2"
    stored = file.create_dataset("x", (4, 2**14), dtype, chunks=(1, 2**14), compression="gzip", **options)
    stored[:] = values = (np.arange(2**16).reshape(4, -1) % 99 - 50).astype("i2")
    assert_serves(stored, values)


def test_damage_spares_the_rows_around_it(key, file):
    values = np.arange(6 * 2**13, dtype=np.int32).reshape(6, -1)
    stored = file.create_dataset("x", data=values, chunks=(1, 2**13), compression="gzip")
    stored.id.write_direct_chunk((2, 0), zlib.compress(values[2])[:-9])
    assert_serves(jaxload.subset(stored, [0, 1, 3, 4, 5]), np.delete(values, 2, 0))
    with pytest.raises(OSError):
        list(jaxload.epoch_iter(key, stored, 4, epoch=0))


@pytest.mark.parametrize("height", [2, 4])
def test_a_dataset_that_shrinks_is_an_error(file, height):
    stored = file.create_dataset("x", data=np.ones((16, 2**14), "u1"), chunks=(height, 2**14), compression="gzip")
    next(batches := jaxload.epoch_iter(None, stored, 1, shuffle=False, prefetch=0))
    stored.resize(15, 0)
    with pytest.raises(OSError, match="had 16 rows, and has lost some"):
        list(batches)
