"""What may be a leaf of the data, and what becomes of its values."""

import copy
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import Recorder, assert_serves, flat, lists, order, ragged

import jaxload
from jaxload._storage.budget import disk_left


def test_every_kind_of_leaf(key, tmp_path):
    h5py = pytest.importorskip("h5py")
    values = np.arange(300, dtype=np.int32).reshape(100, 3)
    np.save(tmp_path / "x.npy", values)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        leaves = {
            "jax": jnp.asarray(values),
            "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
            "fortran": np.asfortranarray(values),
            "strided": values.repeat(2, 0)[::2],
            "big-endian": values.astype(">i4"),
            "frame": pd.DataFrame(values, index=range(100, 0, -1)),
            "h5py": file.create_dataset("x", data=values),
            "zarr": zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(16, 3)),
        }
        assert_serves(leaves, dict.fromkeys(leaves, values), last_batch="pad")
    assert_serves(
        (range(50, -250, -3), pd.Series(values[:, 0], index=values[::-1, 0])), (50 - values[:, 0], values[:, 0])
    )


def test_views_of_images():
    images = np.arange(30 * 3 * 4 * 4, dtype=np.int32).reshape(30, 3, 4, 4)
    views = [images.transpose(0, 2, 3, 1), images[..., ::-1], images[..., :3], images[:, 1:], images[:, 0, ::2]]
    assert_serves(views, list(map(np.ascontiguousarray, views)))


def test_hdf5_chunks_of_records_and_fixed_text(tmp_path):
    h5py = pytest.importorskip("h5py")
    records = np.array([(row, row / 2) for row in range(300)], [("a", ">i2"), ("b", "f8")])
    columns = {"records": records, "text": np.arange(300).astype("S3")}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert_serves({name: file.create_dataset(name, data=x, chunks=(128,)) for name, x in columns.items()}, columns)


@pytest.mark.parametrize("storage", [{}, {"chunks": True}, {"chunks": True, "compression": "gzip"}])
def test_hdf5_rows_whether_close_or_far_apart(tmp_path, storage):
    h5py = pytest.importorskip("h5py")
    columns = {
        "narrow": np.arange(3000, dtype=">i4"),
        "wide": np.arange(3000 * 2500, dtype=np.float32).reshape(3000, 50, 50),
        "image": np.arange(3000 * 1800, dtype=np.int32).reshape(3000, 30, 30, 2),
        "text": np.array([b"row %d" % row for row in range(3000)], object),
        "ragged": ragged([[row] * (1 + row % 3) for row in range(3000)], np.int32),
    }
    kinds = {"text": h5py.string_dtype(), "ragged": h5py.vlen_dtype(np.int32)}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, column in columns.items():
            stored = file.create_dataset(name, data=column, dtype=kinds.get(name), **storage)
            for count in 0, 1, 2, 129, 4000:
                rows = np.random.default_rng(count).integers(0, 3000, count)
                got, expected = (jaxload.gather(data, rows) for data in (stored, column))
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
                assert all(map(np.array_equal, np.asarray(got), np.asarray(expected)))
        pairs = file.create_dataset("pairs", (300,), np.dtype((np.int32, (2,))), **storage)
        pairs[:] = np.arange(600, dtype=np.int32).reshape(300, 2)
        assert_serves(pairs, np.arange(600).reshape(300, 2))


@pytest.mark.parametrize("chunk", [10, 100])
def test_damage_in_hdf5_spares_the_rows_around_it(key, tmp_path, chunk):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=np.arange(1000), chunks=(chunk,), fletcher32=True)
        stored.id.write_direct_chunk((500,), bytes(range(84)))
        whole = np.delete(np.arange(1000), slice(500, 500 + chunk))
        assert_serves(jaxload.subset(stored, whole), whole)
        with pytest.raises(OSError):
            list(jaxload.epoch_iter(key, stored, 4, epoch=0))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"shuffle": jaxload.BlockShuffle(1000, 2)}, {"workers": 1}], ids=str
)
def test_an_iterator_decodes_each_chunk_once_and_the_next_sees_changes(key, options):
    reads = []

    class Counting(zarr.storage.MemoryStore):
        async def get(self, name, *arguments, **options):
            reads.extend([name] * name.startswith("c/"))
            return await super().get(name, *arguments, **options)

    values = np.arange(1, 1 + 2300 * 90, dtype=np.int32).reshape(2300, 90)
    stored = zarr.create_array(Counting(), data=values, chunks=(500, 50))
    view = jaxload.map_batches(stored, np.negative)
    for _ in range(2):
        assert view.spec.shape == (90,)
        reads.clear()
        assert_serves(view, -values, 50, prefetch=1, **options)
        assert len(reads) == len(set(reads)) == 10
        stored[:] = values = values + 1


@pytest.mark.parametrize("workers", [0, 1])
def test_chunks_are_kept_only_within_the_budget_and_while_the_iterator_runs(key, monkeypatch, workers):
    gc.collect()
    room, values = disk_left(), np.arange(4000, dtype=np.int32)
    view = jaxload.subset(zarr.create_array({}, data=values, chunks=(1000,)), values)
    next(batches := jaxload.epoch_iter(key, view, 10, epoch=0, prefetch=0, workers=workers))
    assert disk_left() == room - values.nbytes
    batches.close()
    assert disk_left() == room
    monkeypatch.setenv("JAXLOAD_DISK_BYTES", "100")
    assert_serves(view, values, 500)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_chunked_array_that_shrinks_is_an_error(key, shuffle):
    stored = zarr.create_array({}, data=np.arange(1, 2**13 + 1), chunks=(64,))
    next(batches := jaxload.epoch_iter(key, stored, 4, epoch=0, shuffle=shuffle, prefetch=0))
    stored.resize((2**13 - 10,))
    with pytest.raises(OSError, match="had 8192 rows, and has lost some"):
        list(batches)


def test_keys_can_be_data(key):
    keys = jax.random.split(key, 40)
    batches = jaxload.epoch_iter(key, keys, 2, epoch=0)
    np.testing.assert_array_equal(flat(map(jax.random.key_data, batches)), jax.random.key_data(keys)[order(key, 40)])


def test_what_no_device_holds_stays_numpy(key):
    data = np.array(["a", "b"]), np.array(["2020", "2021"], "M8[Y]"), np.array([1, 2], "m8[s]"), ragged([[1], [2, 3]])
    (batch,) = jaxload.epoch_iter(None, data, 2, shuffle=False)
    assert [(type(leaf), leaf.dtype) for leaf in batch] == [(np.ndarray, leaf.dtype) for leaf in data]
    assert lists(batch) == lists(data)


def test_a_source_gets_sorted_unique_int64(key):
    source = Recorder(50)
    list(jaxload.epoch_iter(key, source, 16, epoch=0, shuffle=jaxload.Weighted(np.ones(50)), last_batch="pad"))
    assert all(ids.dtype == np.int64 and (np.diff(ids) > 0).all() for ids in source.asked)


@pytest.mark.parametrize("width", [1, 2**16])
def test_batches_own_their_memory(width):
    data = jaxload._buffers.empty((64, width), np.dtype(np.float32))
    data[:] = 1
    rows, buffer = ragged([[1, 2], [3]] * 32), data[:2].copy()

    class Reusing(Recorder):
        def __getitem__(self, ids):
            buffer[:] = ids[:, None]
            return buffer

    kept = list(jaxload.epoch_iter(None, (data, rows), 2, shuffle=False))
    reused = list(jaxload.epoch_iter(None, Reusing(64), 2, shuffle=False, threads=1))
    for row in *rows, data:
        row[:] = 0
    assert all((x == 1).all() and lists(y) == [[1, 2], [3]] for x, y in kept)
    assert flat(reused)[:, 0].tolist() == list(range(64))


@pytest.mark.parametrize("put", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("width", [1, 2**16])
def test_donating_a_batch_harms_nothing(put, width):
    data, step = put(np.ones((4, width), np.float32)), jax.jit(lambda x: x * 0, donate_argnums=0)
    for size in 4, 2, 2:
        for batch in jaxload.epoch_iter(None, data, size, shuffle=False):
            assert batch.min() == 1
            step(batch).block_until_ready()


def test_narrowing():
    for bad in np.array([1, 2**32]), np.array([1, 2**32], np.uint64), np.array([1.0, 1e39]), np.array([0, 1e39j]):
        with pytest.raises(ValueError, match=r"data\['x'\] holds .*x64"):
            jaxload.epoch_iter(None, {"x": bad}, 2, shuffle=False)
        with pytest.raises(ValueError, match=r"data\['x'\] holds .*x64"):
            list(jaxload.epoch_iter(None, {"x": jaxload.from_rows(bad)}, 2, shuffle=False))
        with jax.enable_x64():
            batches = jaxload.epoch_iter(None, jaxload.from_rows(bad), 1, shuffle=False)
        np.testing.assert_array_equal(flat(batches), bad, strict=True)
    (batch,) = jaxload.epoch_iter(None, (np.array([0, -9, 1]), np.array([np.inf, np.nan, 1e-300])), 3, shuffle=False)
    chex.assert_type(list(batch), [np.int32, np.float32])
    np.testing.assert_array_equal(batch, [[0, -9, 1], [np.inf, np.nan, 0]])


def test_a_bad_value_deep_in_the_data_comes_after_the_batches_before_it():
    data = np.zeros(200_000, np.int64)
    data[57] = 2**40
    batches = jaxload.epoch_iter(None, data, 10, shuffle=False)
    with pytest.raises(ValueError, match=str(2**40)):
        list(batches)
    assert batches.cursor[:2] == (0, 50)


def test_a_source_that_breaks_the_protocol(key):
    class OneRow(Recorder):
        def __getitem__(self, ids):
            return np.zeros(3)

    with pytest.raises(ValueError, match="asked for 4 rows.*from_rows"):
        next(jaxload.epoch_iter(key, OneRow(8), 4, epoch=0))


def test_an_hdf5_file_gives_its_arrays(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["group/y"] = np.arange(4), np.ones((4, 2))
        assert_serves(file, {"x": np.arange(4), "group": {"y": np.ones((4, 2))}})


def spoil(value):
    """Change every list and dict inside a value."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | np.ndarray) else ():
        spoil(item)
    if isinstance(value, list | dict):
        value.clear()
    return 0


CHATS = ["hi", [{"role": "user", "parts": ["a"]}], {"tools": [{"name": "f"}]}, [None, {"k": [1]}], ["x", ["y"]]]
NESTED = {
    "objects": lambda rows: np.fromiter(rows, object),
    "pandas": lambda rows: jaxload.from_arrow(pd.DataFrame({"chat": rows}))["chat"],
    "from_rows": jaxload.from_rows,
}
SPOILERS = {
    "index": lambda data: spoil(jaxload.subset(data, slice(None))[:]),
    "loop": lambda data: [spoil(batch) for batch in jaxload.epoch_iter(None, data, 2, shuffle=False)],
    "buckets": lambda data: [
        spoil(batch) for batch in jaxload.epoch_iter(None, data, 2, shuffle=jaxload.Buckets([1] * len(CHATS), [1]))
    ],
    "host_transform": lambda data: list(
        jaxload.epoch_iter(None, data, 2, shuffle=False, host_transform=lambda _, row: spoil(row))
    ),
    "map_rows": lambda data: jaxload.map_rows(data, spoil)[:],
    "map_batches": lambda data: jaxload.map_batches(data, lambda batch: np.full(len(batch), spoil(batch)))[:],
    "where": lambda data: jaxload.where(data, lambda batch: np.full(len(batch), spoil(batch)) == 0),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("kind", NESTED)
def test_changing_a_row_at_any_depth_leaves_the_data_alone(kind, spoiler):
    data = NESTED[kind](rows := copy.deepcopy(CHATS))
    SPOILERS[spoiler](data)
    assert rows == CHATS == data[:].tolist()


@pytest.mark.parametrize("dtype", ["str", "category", "Int64"])
def test_the_values_of_a_pandas_column_are_as_the_column(dtype):
    column = pd.Series([3, 1, 2]).astype(dtype)
    assert_serves(column.values, column)


def test_a_frame_of_bools_beside_numbers_is_one_array():
    frame = pd.get_dummies(pd.DataFrame({"x": [0.5, 2], "kind": ["a", "b"]}))
    assert_serves(frame, np.array([[0.5, 1, 0], [2, 0, 1]]))
    with pytest.raises(TypeError, match="would be rounded"):
        jaxload.concat([frame.assign(id=2**60 + 1)])


def test_a_sparse_matrix_is_told_the_way():
    x = scipy.sparse.csr_array(np.eye(9))
    with pytest.raises(TypeError, match="map_batches"):
        jaxload.concat([x])
    assert_serves(jaxload.map_batches(range(x.shape[0]), lambda ids: x[ids].toarray()), np.eye(9))
