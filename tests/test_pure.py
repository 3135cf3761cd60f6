import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, mesh

import jaxload


def test_permutation_dtype_and_device(key):
    assert jaxload.permutation(key, 5).dtype == np.int32
    for n in 5, 2**20 + 1:
        assert jaxload.permutation(key, n, device=jax.devices("cpu")[3]).devices() == {jax.devices("cpu")[3]}
    with jax.enable_x64():
        wide, narrow = jaxload.permutation(key, 5), jaxload.permutation(key, 5, dtype=np.int32)
    assert (wide.dtype, narrow.dtype) == (np.int64, np.int32)
    assert wide.tolist() == narrow.tolist() == jaxload.permutation(key, 5).tolist()


@pytest.mark.parametrize(
    ("n", "dtype", "message"),
    [(-1, None, "-1"), (5, np.int64, "x64"), (2**31, np.int32, "int64"), (300, np.int8, "int8"), (3, float, "float")],
)
def test_permutation_refuses(key, n, dtype, message):
    with pytest.raises(ValueError, match=message):
        jaxload.permutation(key, n, dtype=dtype)


def test_vmap_over_keys_and_epochs(key):
    keys, epochs = jax.random.split(key, 3), jnp.arange(3)
    for fn in (
        lambda k, e: jaxload.permutation(k, 20, epoch=e),
        lambda k, e: jaxload.shuffle(k, jnp.arange(20.0), epoch=e),
        lambda k, e: jaxload.epoch_indices(k, 20, 6, epoch=e, shuffle="indexed")[0],
        lambda k, e: jaxload.gather(jnp.arange(20) * 2, jaxload.epoch_indices(k, 20, 6, epoch=e)[0][1]),
    ):
        np.testing.assert_array_equal(jax.vmap(fn)(keys, epochs), [fn(keys[index], index) for index in range(3)])
        np.testing.assert_array_equal(jax.vmap(fn, (None, 0))(key, epochs), [fn(key, index) for index in range(3)])


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD", jnp.bfloat16])
def test_shuffle_keeps_dtype(key, dtype):
    data = (np.arange(12) % 5).astype(dtype).reshape(6, 2)
    expected = data[np.asarray(jaxload.permutation(key, 6, epoch=1))]
    result = jaxload.shuffle(key, data, epoch=1)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, expected, strict=True)
    with jax.enable_x64():
        np.testing.assert_array_equal(
            np.asarray(jaxload.shuffle(key, jnp.asarray(data), epoch=1)), expected, strict=True
        )


@pytest.mark.parametrize("rank", range(8))
def test_shuffle_ranks(key, rank):
    data = np.arange(3**rank, dtype=np.int32).reshape((3,) * rank)
    expected = data[np.asarray(jaxload.permutation(key, 3))] if rank else data
    np.testing.assert_array_equal(jaxload.shuffle(key, data), expected)
    np.testing.assert_array_equal(jax.jit(jaxload.shuffle)(key, data), expected)


def test_shuffle_of_nothing(key):
    assert jaxload.shuffle(key, np.zeros((0, 2))).shape == jaxload.shuffle(key, jnp.zeros((0, 2))).shape == (0, 2)


def test_shuffle_with_a_symbolic_length(key):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), np.int32)
    exported = jax.export.export(jax.jit(jaxload.shuffle))(key, spec)
    for n in 1, 50, 1626, 2**20 + 1:
        data = np.arange(n, dtype=np.int32)[:, None]
        np.testing.assert_array_equal(exported.call(key, data), jaxload.shuffle(key, data))


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_shuffle_keeps_a_sharding(key, kind):
    data = jax.device_put(np.arange(16), jax.NamedSharding(mesh(kind), jax.P("d")))
    assert jaxload.shuffle(key, data).sharding == data.sharding
    np.testing.assert_array_equal(jax.jit(jaxload.shuffle)(key, data), jaxload.permutation(key, 16))


def test_shuffle_refuses(key):
    for data in [1, 2, 3], list(np.arange(3)), "abc", 5, range(3):
        with pytest.raises(TypeError, match="takes arrays"):
            jaxload.shuffle(key, data)
    for seed in 42, 1.5, np.int32(3), jnp.array(3), jax.random.split(key), np.zeros(3, np.uint32):
        with pytest.raises(TypeError, match=r"jax\.random\.key\("):
            jaxload.shuffle(seed, np.arange(3))
    with pytest.raises(ValueError, match="3.*4"):
        jaxload.shuffle(key, (np.arange(3), np.arange(4)))


def test_traced_ids_need_device_data(key):
    data = np.arange(5)
    for fn in (
        lambda x: jaxload.gather(data, x[None]),
        lambda x: jaxload.shuffle(key, data, epoch=x),
        lambda x: jaxload.batch_at(key, data, 2, step=x, shuffle="indexed"),
    ):
        with pytest.raises(TypeError, match=r"jax\.device_put\(data\)"):
            jax.jit(fn)(1)


def test_gather():
    data = {"a": np.arange(10) * 2, "b": jnp.arange(10.0), "c": Recorder(10), "d": np.array(list("abcdefghij"))}
    batch = jaxload.gather(data, [[9, 0], [0, 3]])
    assert [batch[name].tolist() for name in "abc"] == [[[18, 0], [0, 6]], [[9, 0], [0, 3]], [[9, 0], [0, 3]]]
    assert batch["d"].tolist() == [["j", "a"], ["a", "d"]]
    chex.assert_shape(jaxload.gather(data["b"], []), (0,))
    assert jaxload.gather((data["a"], data["b"]), 4) == (8, 4)
    for rows, error in ([10], IndexError), ([-1], IndexError), ([0.0], TypeError), (np.ones(10, bool), TypeError):
        with pytest.raises(error, match="rows must"):
            jaxload.gather(data, rows)


def test_a_traced_id_out_of_range_gives_no_real_row():
    assert np.isnan(jax.jit(jaxload.gather)(jnp.arange(3.0), jnp.array([3, -1]))).all()


def test_epoch_indices_shapes(key):
    chex.assert_shape(jaxload.epoch_indices(key, 22, (2, 4), epoch=0), (3, 2, 4))
    chex.assert_shape(jaxload.epoch_indices(key, 22, 8, epoch=0, last_batch="drop", shard=(1, 2)), (2, 4))
    chex.assert_shape(jaxload.epoch_indices(key, 0, 8, epoch=0), (0, 8))
    with pytest.raises(ValueError, match='"pad".*"drop"'):
        jaxload.epoch_indices(key, 22, 8, epoch=0, last_batch="partial")
