"""Batches of many megabytes: shared between threads, in pinned memory, or gathered a few at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flat, mesh, order
from jax import NamedSharding, P

import jaxload
from jaxload._place import pinned, routes

ROWS = np.random.default_rng(0).integers(0, 2**31, (300, 2**13), np.int32)  # 32 kB each


@pytest.fixture
def pins(as_accelerator, monkeypatch):
    """The sizes of the blocks that get pinned."""
    sizes, allocate = [], pinned._allocate
    monkeypatch.setattr(pinned, "_allocate", lambda size, device: sizes.append(size) or allocate(size, device))
    pinned._pool.clear()
    return sizes


@pytest.mark.parametrize("kind", ["array", "strided", "file"])
def test_threads_share_one_batch(key, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxload._take.SHARED_BYTES", 2**20)
    np.save(tmp_path / "rows.npy", ROWS)
    data = {"array": ROWS, "strided": np.asfortranarray(ROWS), "file": jaxload.from_npy(tmp_path / "rows.npy")}[kind]
    np.testing.assert_array_equal(flat(jaxload.epoch_iter(key, data, 201, epoch=0, threads=8)), ROWS[order(key, 300)])


@pytest.mark.parametrize("most", [2**30, 2**21])
def test_pinned_memory_is_not_used_again_while_a_batch_needs_it(key, pins, monkeypatch, most):
    monkeypatch.setattr(pinned, "_MOST", most + sum(pinned._sizes.values()))
    step, weights = jax.jit(lambda w, batch: (jnp.tanh(w @ w), batch.sum(1))), jnp.ones((256, 256))
    kept, sums = [], []
    for batch in jaxload.step_iter(key, ROWS, 20, num_steps=150, prefetch=2):  # nothing waits for a step
        weights, total = step(weights, batch)
        sums.append(total)
        kept += [batch] * (len(sums) <= 15)
    expected = np.concatenate([order(key, 300, epoch) for epoch in range(10)])
    np.testing.assert_array_equal(flat(sums), ROWS.sum(1, np.int32)[expected])
    np.testing.assert_array_equal(flat(kept), ROWS[expected[:300]])
    assert 0 < len(pins) < 150 and sum(pinned._sizes.values()) <= pinned._MOST + 3 * max(pins)


def test_users_never_get_pinned_memory(key, pins):
    names = np.full((300, 2**13), "a")
    list(jaxload.epoch_iter(key, (ROWS, names), 100, epoch=0))
    list(jaxload.epoch_iter(key, ROWS, 100, epoch=0, host_transform=lambda _, row: row))
    list(jaxload.epoch_iter(key, jaxload.map_batches(ROWS, lambda batch: batch), 100, epoch=0))
    assert not pins
    list(jaxload.epoch_iter(key, ROWS, 100, epoch=0))
    assert pins


@pytest.mark.parametrize("room", [0, 1, 3, 11])
@pytest.mark.parametrize("sharded", [False, True])
def test_resident_gathers_keep_to_the_memory_for_reading_ahead(key, as_accelerator, monkeypatch, room, sharded):
    made, gatherer = [], routes.gatherer

    def counting(*options):
        return lambda array, ids: made.append(ids.size // 8) or gatherer(*options)(array, ids)

    monkeypatch.setattr(routes, "gatherer", counting)
    monkeypatch.setattr("jaxload._place.placer.PREFETCH_BYTES", room * 8 * 4)
    sharding = NamedSharding(mesh("auto"), P("d")) if sharded else None
    data, batches = jax.device_put(np.arange(800, dtype=np.int32), sharding and sharding.update(spec=P())), []
    for batch in jaxload.epoch_iter(key, data, 8, epoch=0, sharding=sharding):
        assert sum(made) - len(batches) <= max(1, room)
        batches.append(batch)
    assert max(made) == min(max(1, room), 8) and flat(batches).tolist() == order(key, 800).tolist()
