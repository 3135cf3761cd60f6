import gc
import json
import pickle

import chex
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
import zarr
from helpers import Recorder, assert_serves, compilations, flat, lists, order, ragged

import jaxload


def test_every_kind_of_leaf(key, tmp_path):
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


@pytest.mark.parametrize("storage", [{}, {"chunks": True}, {"chunks": True, "compression": "gzip"}])
def test_hdf5_rows_whether_close_or_far_apart(tmp_path, storage):
    columns = {
        "narrow": np.arange(3000, dtype=">i4"),
        "wide": np.arange(3000 * 2500, dtype=np.float32).reshape(3000, 50, 50),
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


def test_damage_in_hdf5_spares_the_rows_around_it(key, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=np.arange(1000), chunks=(10,), fletcher32=True)
        stored.id.write_direct_chunk((500,), bytes(range(84)))
        whole = np.delete(np.arange(1000), slice(500, 510))
        assert_serves(jaxload.subset(stored, whole), whole)
        with pytest.raises(OSError):
            list(jaxload.epoch_iter(key, stored, 4, epoch=0))


def test_next_inside_a_trace_leaves_no_tracer(key):
    batches = jaxload.step_iter(key, np.arange(100), 5)
    assert jax.eval_shape(lambda: next(batches)).shape == (5,)
    np.testing.assert_array_equal(next(batches), order(key, 100)[5:10])


def test_a_resumed_epoch_compiles_all_that_the_next_needs(key):
    data = np.ones((1003, 11), np.float32)
    list(jaxload.epoch_iter(key, data, 10, epoch=0, resume=3))
    with compilations() as seen:
        list(jaxload.epoch_iter(key, data, 10, epoch=1, resume=3))
    assert not seen


def test_an_examples_generator_can_go_to_another_process(key):
    def same(rng, _):
        return pickle.loads(pickle.dumps(rng)).random() == rng.random()

    assert flat(jaxload.epoch_iter(key, range(4), 2, epoch=0, host_transform=same)).all()


def test_one_read_of_a_zarr_chunk_serves_many_batches(key):
    class Counting(zarr.storage.MemoryStore):
        reads = 0

        async def get(self, name, *arguments, **options):
            Counting.reads += name.startswith("c/")
            return await super().get(name, *arguments, **options)

    stored = zarr.create_array(Counting(), data=np.arange(1, 4001), chunks=(1000,))
    np.testing.assert_array_equal(flat(jaxload.epoch_iter(key, stored, 10, epoch=0)), order(key, 4000) + 1)
    assert 4 <= Counting.reads <= 40  # of 1,500 or so, one batch at a time


def test_an_iterator_refuses_jit(key):
    list(jaxload.epoch_iter(key, range(4), 2, epoch=0))
    for closed_over in key, jax.random.key(0), jax.random.PRNGKey(0):
        with pytest.raises(TypeError, match="scan_epoch"):
            jax.jit(lambda key=closed_over: next(jaxload.epoch_iter(key, range(4), 2, epoch=0)))()


def test_keys_can_be_data(key):
    keys = jax.random.split(key, 40)
    batches = jaxload.epoch_iter(key, keys, 2, epoch=0)
    np.testing.assert_array_equal(flat(map(jax.random.key_data, batches)), jax.random.key_data(keys)[order(key, 40)])


def test_what_no_device_holds_stays_numpy(key):
    data = np.array(["a", "b"]), np.array(["2020", "2021"], "M8[Y]"), np.array([1, 2], "m8[s]"), ragged([[1], [2, 3]])
    (batch,) = jaxload.epoch_iter(None, data, 2, shuffle=False)
    assert [(type(leaf), leaf.dtype) for leaf in batch] == [(np.ndarray, leaf.dtype) for leaf in data]
    assert lists(batch) == lists(data)


def test_padding(key):
    items = list(jaxload.epoch_iter(key, np.arange(22.0), 8, epoch=0, last_batch="pad"))
    chex.assert_shape(jax.tree.leaves(items), (8,))
    values, mask = flat(items)
    assert (len(items), mask.sum(), values[mask].mean()) == (3, 22, 10.5)


def test_fewer_rows_than_a_batch(key):
    with pytest.raises(ValueError, match="8 from 3 rows"):
        jaxload.epoch_iter(key, range(3), 8, epoch=0, last_batch="drop")
    shards = [list(jaxload.epoch_iter(key, range(3), 8, epoch=0, last_batch="pad", shard=(i, 8))) for i in range(8)]
    assert [len(items) for items in shards] == [1] * 8
    assert sorted(int(rows[0]) for ((rows, mask),) in shards if mask[0]) == [0, 1, 2]


@pytest.mark.parametrize("last_batch", ["partial", "drop", "pad"])
def test_empty_data(key, last_batch):
    for data in np.zeros((0, 3)), jnp.zeros((0, 3)), Recorder(0):
        batches = jaxload.epoch_iter(key, data, 4, epoch=2, last_batch=last_batch, resume=jaxload.Cursor())
        assert (len(batches), list(batches), batches.cursor) == (0, [], jaxload.Cursor())
        with pytest.raises(ValueError, match="no rows"):
            jaxload.step_iter(key, data, 4)


@pytest.mark.parametrize("threads", [0, 1, 2, 4])
def test_threads_change_nothing(key, threads):
    batches = jaxload.epoch_iter(key, Recorder(15), 5, epoch=0, threads=threads)
    assert [batch.tolist() for batch in batches] == order(key, 15).reshape(3, 5).tolist()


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


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": 42}, TypeError, r"jax\.random\.key\(42\)"),
        ({"key": None}, TypeError, "needs a key"),
        ({"epoch": None}, TypeError, "epoch is required"),
        ({"epoch": -1}, ValueError, "epoch.*-1"),
        ({"epoch": 1.0}, TypeError, "epoch.*1.0"),
        ({"batch_size": 0}, ValueError, "batch_size.*0"),
        ({"batch_size": True}, TypeError, "batch_size"),
        ({"batch_size": ()}, TypeError, "batch_size"),
        ({"batch_size": (4, 2)}, ValueError, "leave 2"),
        ({"data": {"x": np.zeros(100), "y": np.zeros(99)}}, ValueError, r"\['x'\] has 100.*\['y'\] has 99"),
        ({"data": [1, 2, 3]}, TypeError, "np.asarray.*from_rows"),
        ({"data": [np.zeros(2), np.zeros(3)]}, ValueError, "np.asarray.*from_rows"),
        ({"data": "train.npy"}, TypeError, "from_npy"),
        ({"data": {}}, ValueError, "no arrays"),
        ({"data": np.float32(1)}, TypeError, "array with rows"),
        ({"data": range(2**31 + 1)}, ValueError, "does not fit int32"),
        ({"data": np.ma.masked_equal([0, 1], 1)}, TypeError, "masked"),
        ({"data": pd.Series([1, None], dtype="Int64", name="y")}, TypeError, "missing.*'y'"),
        ({"data": pd.DataFrame({"a": [1], "b": ["x"]})}, TypeError, "from_arrow"),
        ({"data": jaxload.mix([range(3)], [1])}, TypeError, "step_iter"),
        ({"shuffle": "yes"}, ValueError, "shuffle must"),
        ({"shuffle": jaxload.Weighted([1, 2])}, ValueError, "2 weights for 10"),
        ({"shuffle": jaxload.LocalShuffle(3)}, ValueError, "batch of 4"),
        ({"last_batch": "keep"}, ValueError, "'keep'"),
        ({"shard": (2, 2)}, ValueError, "below its count"),
        ({"shard": 1}, TypeError, "pair"),
        ({"shard": (0, 3)}, ValueError, "3 shards cannot share a batch of 4"),
        ({"sharding": jax.P("d")}, TypeError, "NamedSharding"),
        ({"sharding": jax.devices("cpu"), "transform": lambda k, x: x}, ValueError, "no prefix"),
        ({"transform": 3}, TypeError, "function"),
        ({"transform": lambda x: x}, TypeError, "argument"),
        ({"transform": lambda k, x: x, "data": np.array(["a"])}, TypeError, "host_transform"),
        ({"resume": -1}, ValueError, "resume"),
        ({"resume": (1, 2)}, TypeError, "three fields"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"threads": 1.5}, TypeError, "threads"),
    ],
)
def test_bad_arguments_raise_at_the_call(key, change, error, message):
    with pytest.raises(error, match=message):
        jaxload.epoch_iter(**{"key": key, "data": range(10), "batch_size": 4, "epoch": 0, **change})


def test_a_source_that_breaks_the_protocol(key):
    class OneRow(Recorder):
        def __getitem__(self, ids):
            return np.zeros(3)

    with pytest.raises(ValueError, match="asked for 4 rows.*from_rows"):
        next(jaxload.epoch_iter(key, OneRow(8), 4, epoch=0))


@pytest.mark.parametrize("data", [np.arange(10), Recorder(10)])
def test_len_spec_and_stats(key, data):
    batches = jaxload.epoch_iter(
        key, {"x": data}, 4, epoch=0, last_batch="pad", resume=1, transform=lambda k, x: x["x"] / 2
    )
    assert jax.tree.map(lambda x: (x.shape, x.dtype), batches.spec) == (((4,), np.float32), ((4,), bool))
    assert len(batches) == len(list(batches)) == 2
    assert batches.stats[:2] == (2, 64) and batches.stats.wait_seconds > 0
    with pytest.raises(TypeError, match="num_steps"):
        len(jaxload.step_iter(key, data, 4))


@pytest.mark.parametrize("put", [np.asarray, jnp.asarray, jaxload.from_rows])
def test_nothing_compiles_after_the_first_epoch(key, put):
    data, traces = put(np.ones((1003, 5), np.float32)), []

    def transform(key, x):
        traces.append(x.shape)
        return x + jax.random.normal(key)

    counts = []
    for epoch in range(3):
        with compilations() as seen:
            list(jaxload.epoch_iter(key, data, 10, epoch=epoch, transform=transform))
        counts.append(len(seen))
    assert counts[0] > 0 and counts[1:] == [0, 0] and traces == [(5,)]


def test_a_transfer_guard_does_not_stop_the_loader(key):
    with jax.transfer_guard("disallow"):
        batches = list(jaxload.epoch_iter(key, np.arange(100), 2, epoch=0, transform=lambda k, x: x))
        jaxload.scan_epoch(key, np.arange(100), 2, lambda c, x: (c, x), None, epoch=0)
    np.testing.assert_array_equal(flat(batches), order(key, 100))


def bits(key, _):
    return jax.random.key_data(key)


def test_each_example_has_its_own_randomness(key):
    def draws(batch_size, **options):
        epochs = [flat(jaxload.epoch_iter(key, range(64), batch_size, epoch=e, **options)) for e in range(3)]
        return np.concatenate(epochs).reshape(192, -1).tolist()

    on_device = draws(8, transform=bits)
    assert len({high for high, _ in on_device}) == len({low for _, low in on_device}) == 192
    assert draws(5, transform=bits, threads=0) == draws((2, 4), transform=bits) == on_device
    assert flat(jaxload.step_iter(key, range(64), 48, num_steps=4, transform=bits)).tolist() == on_device
    scan = jax.jit(lambda k: jaxload.scan_epoch(k, range(64), 8, lambda c, x: (c, x), 0, epoch=1, transform=bits)[1])
    assert scan(key).reshape(64, 2).tolist() == on_device[64:128]
    at = jax.jit(lambda s: jaxload.batch_at(key, jnp.arange(64), 48, step=s, shuffle="indexed", transform=bits))
    assert at(1).tolist() == on_device[48:96]

    def on_host(rng, _):
        return rng.integers(2**31)

    assert len({value for (value,) in draws(8, host_transform=on_host)}) == 192
    assert draws(8, host_transform=on_host) == draws(3, host_transform=on_host, threads=0)


def test_rbg_keys_give_examples_randomness_that_ignores_the_batch():
    key = jax.random.key(0, impl="rbg")
    one, other = (
        flat(jaxload.epoch_iter(key, range(8), size, epoch=0, transform=lambda k, _: jax.random.bits(k)))
        for size in (2, 8)
    )
    np.testing.assert_array_equal(one, other)


def test_without_a_key_transforms_get_none():
    seen = []

    def transform(randomness, x):
        seen.append(randomness)
        return x + 1

    (batch,) = jaxload.epoch_iter(None, range(2), 2, shuffle=False, transform=transform, host_transform=transform)
    assert batch.tolist() == [2, 3] and seen == [None] * 3


def test_host_transform_fixes_ragged_rows_and_cannot_harm_the_data():
    rows = ragged([[1], [2, 3]])

    def total(_, example):
        example["x"][:] *= 2
        return {"sum": example["x"].sum() + example["y"], "name": "a"}

    (batch,) = jaxload.epoch_iter(None, {"x": rows, "y": jnp.arange(2)}, 2, shuffle=False, host_transform=total)
    assert lists(batch) == {"sum": [2, 11], "name": ["a", "a"]} and lists(rows) == [[1], [2, 3]]
    with pytest.raises(ValueError, match=r"example 1 of step 0.*int64\[2\].*int64\[1\]"):
        list(jaxload.epoch_iter(None, rows, 2, shuffle=False, host_transform=lambda _, x: x))


@pytest.mark.parametrize("prefetch", [0, None])
def test_resuming_twice_after_any_step(key, prefetch):
    def run(resume, steps):
        rows = []
        for epoch in range(3):
            batches = jaxload.epoch_iter(key, range(10), 4, epoch=epoch, resume=resume, prefetch=prefetch)
            while len(rows) < steps and (batch := next(batches, None)) is not None:
                rows.append(batch.tolist())
                cursor = json.loads(json.dumps(batches.cursor))
        return rows, cursor if rows else resume

    unbroken, _ = run(jaxload.Cursor(), 9)
    for stop in range(10):
        first, cursor = run(jaxload.Cursor(), stop)
        second, cursor = run(cursor, 2)
        assert first + second + run(cursor, 9)[0] == unbroken


def test_no_skipped_row_is_read():
    source = Recorder(10**6)
    with jaxload.epoch_iter(None, source, 4, shuffle=False, resume=100_000) as batches:
        assert batches.spec.shape == (4,) and next(batches)[0] == 400_000
    assert min(ids.min() for ids in source.asked) == 400_000


def test_a_cursor_under_another_batch_size(key):
    batches = jaxload.epoch_iter(key, range(22), 4, epoch=1, last_batch="drop")
    for _ in range(3):
        next(batches)
    np.testing.assert_array_equal(
        flat(jaxload.epoch_iter(key, range(22), 6, epoch=1, resume=batches.cursor)), order(key, 22, 1)[12:]
    )
    np.testing.assert_array_equal(
        flat(jaxload.epoch_iter(key, range(22), 5, epoch=1, resume=batches.cursor)), order(key, 22, 1)[10:]
    )
    list(batches)
    for epoch in 0, 1:
        again = jaxload.epoch_iter(key, range(22), 1, epoch=epoch, resume=batches.cursor)
        assert (list(again), again.cursor) == ([], batches.cursor)


def test_foreign_cursors_are_refused(key):
    arguments = {"key": key, "data": range(20), "batch_size": 4, "epoch": 0}
    batches = jaxload.epoch_iter(**arguments)
    next(batches)
    for change in {"key": jax.random.key(1)}, {"data": range(21)}, {"shuffle": "indexed"}, {"shuffle": False}:
        with pytest.raises(ValueError, match="another key, data length or order"):
            jaxload.epoch_iter(**{**arguments, **change}, resume=batches.cursor)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="another key"):
        jaxload.epoch_iter(**arguments, resume=batches.cursor)


def test_a_cursor_survives_orbax(key, tmp_path):
    batches = jaxload.epoch_iter(key, range(20), 4, epoch=2)
    next(batches)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"cursor": batches.cursor})
        checkpointer.wait_until_finished()
        restored = [
            checkpointer.restore(tmp_path / "saved", like)["cursor"] for like in (None, {"cursor": jaxload.Cursor()})
        ]
    for cursor in *restored, jax.tree.map(jnp.asarray, batches.cursor), np.array(batches.cursor):
        np.testing.assert_array_equal(
            flat(jaxload.epoch_iter(key, range(20), 4, epoch=2, resume=cursor)), order(key, 20, 2)[4:]
        )


def test_a_trillion_rows_resumed_at_a_billion_steps(key):
    with jax.enable_x64():
        batches = jaxload.step_iter(key, range(10**12), 4096, resume=10**9)
        expected = next(jaxload.epoch_iter(key, range(10**12), 4096, epoch=4, resume=10**9))
    np.testing.assert_array_equal(next(batches), expected)
    assert batches.cursor[:2] == (4, 96 * 10**9 + 4096)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("n", "size", "shuffle"), [(10_007, 4096, "indexed"), (5, 64, "indexed"), (1001, 48, jaxload.LocalShuffle(3))]
)
def test_traced_steps_are_exact_past_int32(key, n, size, shuffle, x64):
    options = {"shuffle": shuffle, "transform": lambda k, x: (x, jax.random.key_data(k))}
    with jax.enable_x64(x64):
        traced = jax.jit(lambda x, step: jaxload.batch_at(key, x, size, step=step, **options))
        for step in 0, 20, 600_000, 2**31 - 1:
            chex.assert_trees_all_equal(
                traced(jnp.arange(n), step), jaxload.batch_at(key, range(n), size, step=step, **options)
            )


def test_a_traced_batch_at_will_not_sort_at_every_step(key):
    with pytest.raises(ValueError, match='shuffle="indexed"'):
        jax.jit(lambda step: jaxload.batch_at(key, jnp.arange(100), 4, step=step))(0)


@pytest.mark.parametrize("n", [0, 3, 8, 10])
def test_scan_epoch_ends_with_a_partial_batch(key, n):
    total, sums = jaxload.scan_epoch(key, np.arange(n), 4, lambda c, x: (c + len(x), x.sum()), 0, epoch=0)
    assert total == n and sums.tolist() == [batch.sum() for batch in jaxload.epoch_iter(key, range(n), 4, epoch=0)]


def test_scan_epoch_refuses(key):
    with pytest.raises(ValueError, match='changes shape.*"pad"'):
        jaxload.scan_epoch(key, np.arange(10), 4, lambda c, x: (c, x), 0, epoch=0)
    with pytest.raises(TypeError, match="device_put"):
        jaxload.scan_epoch(key, Recorder(8), 4, lambda c, x: (c, x), 0, epoch=0)
    with pytest.raises(ValueError, match="does not fit"):
        jaxload.scan_epoch(key, np.array([2**40]), 1, lambda c, x: (c, x), 0, epoch=0)


def test_scan_epoch_for_ensembles_and_gradients(key):
    def last(key, scale):
        return jaxload.scan_epoch(key, np.arange(20.0), 4, lambda c, x: (x[-1] * scale, None), 0.0, epoch=0)[0]

    keys = jax.random.split(key, 3)
    expected = [order(each, 20)[-1] for each in keys]
    np.testing.assert_array_equal(jax.vmap(last, (0, None))(keys, 1.0), expected)
    assert jax.grad(last, 1)(keys[0], 2.0) == expected[0]


def test_traced_steps_over_uneven_shares(key):
    options = {"shuffle": jaxload.LocalShuffle(8)}
    run = jax.jit(
        lambda x: jax.lax.map(lambda step: jaxload.batch_at(key, x, 16, step=step, **options), jnp.arange(50))
    )
    np.testing.assert_array_equal(
        run(jnp.arange(13)), list(jaxload.step_iter(key, range(13), 16, num_steps=50, **options))
    )


def test_code_that_reuses_its_result():
    scratch = np.zeros(1)

    def fill(*arguments):
        scratch[:] = arguments[-1]
        return {"x": scratch}

    dataset = type("Dataset", (Recorder,), {"__getitem__": fill})(4)
    for data, transform in (jaxload.from_rows(dataset), None), (range(4), fill):
        (batch,) = jaxload.epoch_iter(None, data, 4, shuffle=False, host_transform=transform)
        assert batch["x"].ravel().tolist() == [0, 1, 2, 3]


def test_a_method_sees_its_objects_present_state(key):
    class Model:
        def step(self, total, batch):
            return total + batch.sum() * self.rate, None

    model = Model()
    for model.rate in 1, 3:
        assert jaxload.scan_epoch(key, np.ones(8), 4, model.step, 0.0, epoch=0)[0] == 8 * model.rate


def test_what_a_function_closes_over_goes_with_it(key):
    def run():
        large = jnp.ones(12_345)
        options = {"epoch": 0, "transform": lambda _, x: large[x]}
        jaxload.scan_epoch(key, np.arange(8), 4, lambda c, x: (c + x.sum() * large.sum(), None), 0.0, **options)
        list(jaxload.epoch_iter(key, range(8), 4, **options))

    for _ in range(4):
        run()
    gc.collect()
    assert not [array for array in jax.live_arrays() if array.shape == (12_345,)]


def test_batches_are_jax_arrays_with_jit_disabled(key):
    with jax.disable_jit():
        assert all(
            isinstance(batch, jax.Array) for batch in jaxload.epoch_iter(key, np.arange(41.0), 4, epoch=0, threads=1)
        )
