"""The iterators' arguments, the last batch, and `Batches`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import Recorder, flat, order

import jaxload


def test_next_inside_a_trace_leaves_no_tracer(key):
    batches = jaxload.step_iter(key, np.arange(100), 5)
    assert jax.eval_shape(lambda: next(batches)).shape == (5,)
    np.testing.assert_array_equal(next(batches), order(key, 100)[5:10])


def test_an_iterator_refuses_jit(key):
    list(jaxload.epoch_iter(key, range(4), 2, epoch=0))
    for closed_over in key, jax.random.key(0), jax.random.PRNGKey(0):
        with pytest.raises(TypeError, match="scan_epoch"):
            jax.jit(lambda key=closed_over: next(jaxload.epoch_iter(key, range(4), 2, epoch=0)))()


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


def test_a_transfer_guard_does_not_stop_the_loader(key):
    with jax.transfer_guard("disallow"):
        batches = list(jaxload.epoch_iter(key, np.arange(100), 2, epoch=0, transform=lambda k, x: x))
        jaxload.scan_epoch(key, np.arange(100), 2, lambda c, x: (c, x), None, epoch=0)
    np.testing.assert_array_equal(flat(batches), order(key, 100))


def test_batches_are_jax_arrays_with_jit_disabled(key):
    with jax.disable_jit():
        assert all(
            isinstance(batch, jax.Array) for batch in jaxload.epoch_iter(key, np.arange(41.0), 4, epoch=0, threads=1)
        )
