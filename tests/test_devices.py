import contextlib
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, compilations, flat, mesh, order
from jax import NamedSharding, P

import jaxload

VALUES = np.arange(600 * 4, dtype=np.float32).reshape(600, 4)


@pytest.fixture(params=["explicit", "auto", "mixed", "explicit, set", "auto, set"])
def grid(request):
    made = mesh(request.param.split(",")[0])
    with jax.set_mesh(made) if "set" in request.param else contextlib.nullcontext():
        yield made


def homes(grid):
    return {
        "numpy": VALUES,
        "one device": jax.device_put(VALUES, jax.devices("cpu")[5]),
        "replicated": jax.device_put(VALUES, NamedSharding(grid, P())),
        "by rows": jax.device_put(VALUES, NamedSharding(grid, P("d"))),
        "by both": jax.device_put(VALUES, NamedSharding(grid, P("m", "d"))),
        "other mesh": jax.device_put(VALUES, NamedSharding(mesh("auto", (2,), ("x",)), P("x"))),
    }


def test_batches_have_exactly_the_sharding_asked_for(key, grid):
    sharding, data = NamedSharding(grid, P("d", "m")), {**homes(grid), "labels": np.arange(600)}
    rows = order(key, 600).tolist()
    batches = jaxload.epoch_iter(key, data, 32, epoch=0, sharding=sharding, last_batch="pad")
    items = list(batches)
    for batch, mask in [*items, batches.spec]:
        assert batch["labels"].sharding == mask.sharding == NamedSharding(grid, P("d"))
        assert all(batch[name].sharding == sharding for name in data if name != "labels")
    batch, mask = flat(items)
    chex.assert_trees_all_equal(
        jax.tree.map(lambda x: x[mask], batch), jax.tree.map(lambda x: np.asarray(x)[rows], data)
    )
    gathered = jaxload.gather(data, rows[:32], sharding=sharding)
    chex.assert_trees_all_equal(gathered, items[0][0])
    assert jax.tree.map(lambda x: x.sharding, gathered) == jax.tree.map(lambda x: x.sharding, items[0][0])


def test_the_step_compiles_once(key, grid):
    step, sharding = jax.jit(lambda x: x.sum()), NamedSharding(grid, P("d", None))
    epochs = [list(jaxload.epoch_iter(key, x, 24, epoch=0, sharding=sharding)) for x in homes(grid).values()]
    step(epochs[0][0])
    with compilations() as seen:
        jax.block_until_ready([step(batches[index]).block_until_ready() for batches in epochs for index in (0, -1)])
    assert not seen


def test_without_a_sharding_batches_lie_with_the_data(key, grid):
    for data in homes(grid).values():
        batches = list(jaxload.epoch_iter(key, data, 35, epoch=0))
        like = jax.device_put(data)
        assert all((x.devices(), x.committed) == (like.devices(), like.committed) for x in batches)
        np.testing.assert_array_equal(flat(batches), VALUES[order(key, 600)])


def test_a_sharding_for_each_leaf(key, grid):
    device = jax.devices("cpu")[2]
    shardings = {"a": NamedSharding(grid, P("d")), "b": NamedSharding(grid, P()), "c": device}
    data = {"a": (VALUES, Recorder(600)), "b": VALUES, "c": VALUES}
    batch = next(jaxload.epoch_iter(key, data, 8, epoch=0, sharding=shardings))
    assert [x.sharding for x in (*batch["a"], batch["b"])] == [shardings[name] for name in "aab"]
    assert batch["c"].devices() == {device}
    with pytest.raises(ValueError, match="no prefix"):
        jaxload.epoch_iter(key, (VALUES, VALUES), 8, epoch=0, sharding=shardings)


def crop(key, x):
    return {"crop": jax.lax.dynamic_slice(x, (jax.random.randint(key, (), 0, 3),), (2,)), "constant": 1}


@pytest.mark.parametrize(("shape", "spec"), [(24, P("d", "m")), ((3, 8), P(None, "d")), (24, P(("d", "m")))])
def test_transforms_on_any_topology(key, grid, shape, spec):
    options = {"shuffle": "indexed", "transform": crop}
    expected = jax.tree.map(np.asarray, jaxload.batch_at(key, VALUES, shape, step=1, **options))
    options["sharding"], data = NamedSharding(grid, spec), homes(grid)["by rows"]
    wanted = NamedSharding(grid, P(*spec[: np.size(shape)]))
    traced = jax.jit(lambda x, step: jaxload.batch_at(key, x, shape, step=step, **options))(data, 1)
    for batch in *(jaxload.batch_at(key, x, shape, step=1, **options) for x in (VALUES, data)), traced:
        chex.assert_trees_all_equal(jax.tree.map(np.asarray, batch), expected)
        assert batch["crop"].sharding.is_equivalent_to(wanted, batch["crop"].ndim)
    for x in VALUES, data:
        total, ys = jaxload.scan_epoch(key, x, shape, lambda c, x: (c + x["constant"].sum(), x), 0, epoch=0, **options)
        assert total == 600
        np.testing.assert_array_equal(np.asarray(ys["crop"])[1], expected["crop"])


def test_local_shuffle_gathers_without_collectives(key, grid):
    sharding, data = NamedSharding(grid, P("d")), homes(grid)["by rows"]

    def communicates(shuffle):
        at = jax.jit(lambda x, step: jaxload.batch_at(key, x, 16, step=step, shuffle=shuffle, sharding=sharding))
        expected = jaxload.batch_at(key, VALUES, 16, step=50, shuffle=shuffle)
        np.testing.assert_array_equal(at(data, 50), expected)
        np.testing.assert_array_equal(
            jaxload.batch_at(key, data, 16, step=50, shuffle=shuffle, sharding=sharding), expected
        )
        text = at.lower(data, 50).compile().as_text()
        return any(name in text for name in ("all-gather", "all-reduce", "all-to-all", "collective-permute"))

    assert communicates("indexed") and not communicates(jaxload.LocalShuffle(4))


def test_pmap(key):
    sharding = NamedSharding(mesh("auto", (8,), ("d",)), P("d"))
    total = jax.pmap(lambda x: jax.lax.psum(x.sum(), "i"), "i", devices=jax.devices("cpu"))
    batches = jaxload.epoch_iter(key, np.arange(40), (8, 2), epoch=0, sharding=sharding)
    assert sum(int(np.asarray(total(batch))[0]) for batch in batches) == 780


def test_a_long_epoch_of_gathers_that_communicate_does_not_deadlock(key):
    sharding = NamedSharding(mesh("auto"), P("d"))
    batches = list(jaxload.epoch_iter(key, jax.device_put(np.arange(4000), sharding), 8, epoch=0, sharding=sharding))
    np.testing.assert_array_equal(flat(batches), order(key, 4000))


def test_a_shard_on_local_devices(key):
    sharding = NamedSharding(mesh("auto"), P("d"))
    batch = next(jaxload.epoch_iter(key, range(32), 16, epoch=0, shard=(1, 2), sharding=sharding))
    assert batch.sharding == sharding and batch.tolist() == order(key, 32)[8:16].tolist()


def test_what_devices_cannot_share(key):
    sharding = NamedSharding(mesh("auto", (8,), ("d",)), P("d"))
    with pytest.raises(ValueError, match='1001 rows in batches of 128 leave 105.*8 devices.*"pad".*"drop"'):
        jaxload.epoch_iter(key, range(1001), 128, epoch=0, sharding=sharding)
    with pytest.raises(ValueError, match="8 devices cannot share a batch of 12"):
        jaxload.step_iter(key, range(1001), 12, sharding=sharding)
    with pytest.raises(ValueError, match=r"data\[0\] has batches of shape \(8, 4\)"):
        jaxload.step_iter(key, (VALUES,), 8, sharding=sharding.update(spec=P(None, "d")))


def test_the_default_device_is_taken_at_the_call(key):
    device = jax.devices("cpu")[6]
    with jax.default_device(device):
        made = [jaxload.epoch_iter(key, data, 8, epoch=0) for data in (VALUES, Recorder(600))]
    assert all(batch.devices() == {device} for batches in made for batch in batches)


@pytest.mark.parametrize(
    "shuffle", [True, False, "indexed", jaxload.Weighted(np.arange(600.0)), jax.random.permutation]
)
@pytest.mark.parametrize("sharded", [False, True])
def test_the_accelerator_path_gives_the_same_batches(key, request, shuffle, sharded):
    options = {
        "shuffle": shuffle,
        "transform": crop,
        "sharding": NamedSharding(mesh("auto"), P("d")) if sharded else None,
    }

    def everything(data):
        steps = flat(jaxload.step_iter(key, data, 16, num_steps=83, **options))
        scan = jaxload.scan_epoch(key, data, 16, lambda c, x: (c, x), 0, epoch=1, last_batch="pad", **options)
        return steps, flat(jaxload.epoch_iter(key, data, 16, epoch=1, last_batch="pad", **options)), scan

    expected = everything(VALUES)
    request.getfixturevalue("as_accelerator")
    for data in VALUES, jnp.asarray(VALUES):
        chex.assert_trees_all_equal(everything(data), expected)


def test_data_on_an_accelerator_stays_there_and_only_its_gathers_compile(key, as_accelerator, monkeypatch):
    monkeypatch.setattr("jaxload._place.routes.take_rows", None)
    data, expected = jnp.arange(6000), jax.random.permutation(jax.random.fold_in(key, 0), 6000)
    with compilations() as seen:
        rows = flat(jaxload.epoch_iter(key, data, 7, epoch=0))
    np.testing.assert_array_equal(rows, expected)
    assert len(seen) <= 3  # a stack of batches, one batch, and the short last one


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_keys_whose_bits_depend_on_the_device_give_the_cpus_order(impl, as_accelerator, monkeypatch):
    key, data = jax.random.key(1, impl=impl), jnp.arange(600)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.random.permutation(jax.random.fold_in(jax.random.key(1, impl=impl), 0), 600).tolist()
    monkeypatch.setattr("jaxload._order.table.jnp", None)  # no table may be sorted on a device
    assert jaxload.permutation(key, 600).tolist() == expected
    assert flat(jaxload.epoch_iter(key, data, 200, epoch=0)).tolist() == expected
    assert jaxload.scan_epoch(key, data, 200, lambda c, x: (c, x), 0, epoch=0)[1].ravel().tolist() == expected


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("shuffle", [True, "indexed", jaxload.BlockShuffle(16, 4)])
def test_an_accelerators_batches_equal_the_cpus(key, shuffle):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = flat(jaxload.epoch_iter(key, VALUES, 7, epoch=0, shuffle=shuffle, transform=crop))
    for data in VALUES, jax.device_put(VALUES):
        batches = list(jaxload.epoch_iter(key, data, 7, epoch=0, shuffle=shuffle, transform=crop))
        assert batches[0]["crop"].devices() == {jax.devices()[0]}
        chex.assert_trees_all_equal(flat(batches), expected)


def test_a_transform_may_close_over_an_array(key, grid):
    mean = jax.device_put(np.ones(4, np.float32), NamedSharding(grid, P()))
    options = {"epoch": 0, "sharding": NamedSharding(grid, P("d")), "transform": lambda _, x: x - mean}
    expected = VALUES[order(key, 600)] - 1
    np.testing.assert_array_equal(flat(jaxload.epoch_iter(key, VALUES, 200, **options)), expected)
    ys = jaxload.scan_epoch(key, VALUES, 200, lambda c, x: (c, x), None, **options)[1]
    np.testing.assert_array_equal(np.asarray(ys).reshape(600, 4), expected)


def test_an_uncommitted_array_does_not_pull_the_step_to_its_device(key):
    data, device = jnp.asarray(VALUES), jax.devices("cpu")[6]
    with jax.default_device(device):
        for batch in next(jaxload.epoch_iter(key, data, 8, epoch=0)), jaxload.gather(data, [1]):
            assert (batch + 1).devices() == data[np.arange(8)].devices() and not batch.committed


def test_views_of_arrays_on_an_accelerator_do_not_keep_compiling(key, as_accelerator):
    data = jaxload.concat([jnp.asarray(VALUES[:300]), jnp.asarray(VALUES[300:])])
    batches = jaxload.step_iter(key, data, 50, num_steps=60, prefetch=0)
    first = next(batches)
    with compilations() as seen:
        rows = flat([first, *batches])
    assert not seen and (rows[:600] == VALUES[order(key, 600)]).all()


@pytest.mark.parametrize("sharded", [False, True])
def test_uploads_do_not_depend_on_jaxlibs_own_function(key, monkeypatch, sharded):
    options = {"epoch": 0, "sharding": NamedSharding(mesh("explicit"), P("d")) if sharded else None}
    direct = list(jaxload.epoch_iter(key, VALUES, 200, **options))
    jaxload._place.transfer.uploader.cache_clear()
    monkeypatch.setitem(sys.modules, "jaxlib.xla_client", None)
    public = list(jaxload.epoch_iter(key, VALUES, 200, **options))
    jaxload._place.transfer.uploader.cache_clear()
    assert len({(jax.typeof(x), x.sharding, x.committed) for x in direct + public}) == 1
    np.testing.assert_array_equal(flat(direct), flat(public))
