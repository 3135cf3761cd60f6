"""`scan_epoch` and a traced `batch_at`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Recorder, order

import jaxload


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


def test_a_method_sees_its_objects_present_state(key):
    class Model:
        def step(self, total, batch):
            return total + batch.sum() * self.rate, None

    model = Model()
    for model.rate in 1, 3:
        assert jaxload.scan_epoch(key, np.ones(8), 4, model.step, 0.0, epoch=0)[0] == 8 * model.rate
