import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import flat, order
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxload
from jaxload._order.hashing import PERMUTE_WORDS, permute
from jaxload._order.keys import Key, Stream


@pytest.mark.parametrize("n", [0, 1, 2, 100, 1625, 1626, 70_000, 2**20])
def test_default_order_is_jaxs(key, n):
    expected = jax.random.permutation(jax.random.fold_in(key, 3), n)
    chex.assert_trees_all_equal(jaxload.permutation(key, n, epoch=3), expected, strict=True)
    if 0 < n < 2**20:
        np.testing.assert_array_equal(order(key, n, 3), expected)
        np.testing.assert_array_equal(jax.jit(lambda k, e: jaxload.permutation(k, n, epoch=e))(key, 3), expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("partitionable", [True, False])
def test_default_order_follows_jaxs_settings(impl, partitionable):
    key = jax.random.key(1, impl=impl)
    with jax.threefry_partitionable(partitionable):
        got = flat(jaxload.epoch_iter(key, range(2000), 10, epoch=2))
        np.testing.assert_array_equal(got, jax.random.permutation(jax.random.fold_in(key, 2), 2000))


@pytest.mark.parametrize("n", [1, 7, 255, 256, 1626, 8191, 8192])
@pytest.mark.parametrize("first", [0, 61, 2**32 - 70])
def test_short_epochs_that_are_sorted_together_are_jaxs(key, n, first):
    epochs = range(first, first + (67 if n < 1000 else 9))
    expected = [jax.random.permutation(jax.random.fold_in(key, np.uint32(epoch)), n) for epoch in epochs]
    np.testing.assert_array_equal(
        list(jaxload.step_iter(key, range(n), n, resume=first, num_steps=epochs.stop)), expected
    )
    np.testing.assert_array_equal([order(key, n, epoch) for epoch in epochs], expected)


def test_a_remembered_order_serves_no_other_key_or_setting():
    for seed, partitionable in itertools.product([0, 1, 0], [True, False]):
        with jax.threefry_partitionable(partitionable):
            expected = jax.random.permutation(jax.random.fold_in(jax.random.key(seed), 0), 50)
            batch = next(jaxload.epoch_iter(jax.random.key(seed), range(50), 50, epoch=0))
            np.testing.assert_array_equal(batch, expected)


@given(st.integers(0, 2**31 - 1), st.integers(0, 2**32 - 1))
def test_an_epochs_key_is_fold_ins(seed, epoch):
    key = jax.random.split(jax.random.key(seed))[1]
    expected = jax.random.key_data(jax.random.fold_in(key, np.uint32(epoch)))
    np.testing.assert_array_equal(Key.of(key).at_epoch(epoch).data, expected, strict=True)


def test_large_default_order_is_indexed(key):
    n = 2**20 + 1
    np.testing.assert_array_equal(jaxload.permutation(key, n, epoch=2), order(key, n, 2, "indexed"))


def test_legacy_and_typed_keys_agree():
    np.testing.assert_array_equal(order(jax.random.PRNGKey(5), 50), order(jax.random.key(5), 50))


@pytest.mark.parametrize("shuffle", [True, "indexed"])
def test_every_key_and_epoch_has_its_own_order(shuffle):
    pairs = itertools.product(range(8), range(8))
    assert len({tuple(order(jax.random.key(seed), 100, epoch, shuffle)) for seed, epoch in pairs}) == 64


def test_epochs_past_32_bits_differ(key):
    assert order(key, 50, 2**32).tolist() != order(key, 50, 0).tolist()


def words(seed):
    return Key(np.array([0, seed], np.uint32), "threefry2x32").words(Stream.ROWS, PERMUTE_WORDS)


def test_indexed_is_a_bijection():
    for n in sorted({n for power in range(21) for n in (2**power - 1, 2**power, 2**power + 1) if n}):
        np.testing.assert_array_equal(np.sort(permute(words(n), np.arange(n), n)), np.arange(n))


@pytest.mark.parametrize("n", [2**31 - 1, 2**32, 2**32 + 1, 10**12, 2**62 + 1, 2**63 - 1])
def test_indexed_at_huge_sizes(n):
    rows = permute(words(1), np.concatenate([np.arange(20_000), n - 1 - np.arange(20_000)]), n)
    assert len(set(rows.tolist())) == 40_000 and rows.min() >= 0 and rows.max() < n
    assert stats.kstest(rows / n, "uniform").pvalue > 1e-4


def assert_uniform(values, cells):
    assert 1e-4 < stats.chisquare(np.bincount(values, minlength=cells)).pvalue < 1 - 1e-4


def orders_of_many_keys(n, positions, keys):
    """One order for each of the seeds 0, 1, 2 and so on, which are as alike as keys get."""

    def one(seed):
        key = Key(jnp.stack([seed * 0, seed]), "threefry2x32")
        return permute(key.words(Stream.ROWS, PERMUTE_WORDS), jnp.asarray(positions), n)

    return np.asarray(jax.jit(jax.vmap(one))(jnp.arange(keys, dtype=np.uint32))).astype(np.int64)


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_indexed_whole_orders_are_uniform(n):
    _, which = np.unique(orders_of_many_keys(n, np.arange(n), 50_000) @ n ** np.arange(n), return_inverse=True)
    assert_uniform(which, math.factorial(n))


@pytest.mark.parametrize("n", [17, 64, 65, 100, 256])
def test_indexed_pairs_are_uniform(n):
    rows = orders_of_many_keys(n, [0, 1, 8, 16], 400_000)
    for other in 1, 2, 3:
        assert_uniform(rows[:, 0] * (n - 1) + (rows[:, other] - rows[:, 0]) % n - 1, n * (n - 1))


def test_indexed_orders_are_odd_as_often_as_even():
    rows = orders_of_many_keys(64, np.arange(64), 4000)
    assert_uniform(np.triu(rows[:, :, None] > rows[:, None, :]).sum((1, 2)) % 2, 2)


@pytest.mark.parametrize("n", [2**20, 1_000_003, 10**9])
def test_indexed_neighbours_and_low_bits_are_uniform(n):
    positions = np.arange(50_000)
    rows = permute(words(n), positions, n)
    coarse = rows * 16 // n
    assert_uniform(coarse[::2] * 16 + coarse[1::2], 256)
    assert_uniform(rows[::2] % 16 * 16 + rows[1::2] % 16, 256)
    assert_uniform(positions % 16 * 16 + rows % 16, 256)
    assert_uniform(np.diff(rows) % n * 256 // n, 256)
    assert_uniform(orders_of_many_keys(n, [12345], 50_000)[:, 0] * 256 // n, 256)


ORDERS = {
    "default": True,
    "indexed": "indexed",
    "local": jaxload.LocalShuffle(2),
    "block": jaxload.BlockShuffle(7, 3),
    "weighted": jaxload.Weighted(np.arange(2000) % 5),
}
STORED = {
    "default": [899, 1127, 716, 488, 147],
    "indexed": [865, 715, 265, 49, 295],
    "local": [971, 703, 510, 405, 1767],
    "block": [1908, 1653, 1655, 203, 959],
    "weighted": [1048, 872, 1739, 637, 237],
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ORDERS)
def test_stored_orders_on_the_host_and_under_jit(key, name, x64):
    with jax.enable_x64(x64):
        rows = order(key, 2000, 1, ORDERS[name])
        traced = jax.jit(lambda k, e: jaxload.epoch_indices(k, 2000, 2000, epoch=e, shuffle=ORDERS[name]))(key, 1)
    assert rows[[0, 1, 2, 999, 1999]].tolist() == STORED[name]
    np.testing.assert_array_equal(traced[0][0], rows)


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_block_shuffle_takes_whole_blocks_a_window_at_a_time(n, size, window, epoch):
    rows = order(jax.random.key(0), n, epoch, jaxload.BlockShuffle(size, window))
    assert sorted(rows) == list(range(n))
    blocks = rows // size
    spans = [np.flatnonzero(blocks == block)[[0, -1]] for block in set(blocks)]
    assert max(sum(first <= at <= last for first, last in spans) for at in range(n)) <= window


def test_block_shuffle_moves_its_short_block_and_mixes_windows(key):
    orders = [order(key, 95, epoch, jaxload.BlockShuffle(10, 2)) for epoch in range(40)]
    assert {int(np.flatnonzero(rows == 94)[0]) // 20 for rows in orders} == set(range(5))
    assert all(len(set(rows[:10] // 10)) == 2 for rows in orders[:3])


@given(st.integers(4, 60), st.integers(1, 4), st.integers(1, 3))
def test_local_shuffle_keeps_each_slice_in_its_share(n, shards, each):
    rows, mask = map(
        np.asarray,
        jaxload.epoch_indices(jax.random.key(0), n, shards * each, epoch=0, shuffle=jaxload.LocalShuffle(shards)),
    )
    for shard in range(shards):
        mine, share = np.s_[:, shard * each : (shard + 1) * each], range(n * shard // shards, n * (shard + 1) // shards)
        assert sorted(rows[mine][mask[mine]]) == list(share)
        assert set(rows[mine].flat) == set(share)


def test_local_shuffle_gives_uneven_shares_their_own_epochs(key):
    rows = np.stack(list(jaxload.step_iter(key, range(7), 2, num_steps=12, shuffle=jaxload.LocalShuffle(2))))
    assert np.sort(rows[:, 0].reshape(4, 3)).tolist() == [[0, 1, 2]] * 4
    assert np.sort(rows[:, 1].reshape(3, 4)).tolist() == [[3, 4, 5, 6]] * 3


def test_weighted_draws_in_proportion(key):
    weights = np.array([0, 1, 0, 2, 1e-300, 5, 2, 0])
    rows = flat(jaxload.step_iter(key, range(8), 4000, num_steps=2, shuffle=jaxload.Weighted(weights * 1e300)))
    counts = np.bincount(rows, minlength=8)
    assert not counts[weights < 1].any()
    assert stats.chisquare(counts[weights >= 1], weights[weights >= 1] * 800).pvalue > 1e-3


@given(st.lists(st.tuples(st.sampled_from([0, 1, 3, 1000]), st.integers(1, 300)), max_size=5), st.data())
def test_weighted_with_runs_of_zeros_and_heavy_rows(runs, data):
    runs.insert(data.draw(st.integers(0, len(runs))), (1, 1))
    weights, key = [weight for weight, count in runs for _ in range(count)], jax.random.key(len(runs))
    expected = oracle.weighted(jax.random.fold_in(key, 0), weights)
    assert order(key, len(weights), 0, jaxload.Weighted(weights)).tolist() == expected


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "weight 1 is -1"), ([np.nan], "0 is nan"), ([np.inf], "inf"), ([0, 0], "all zero"), ([[1]], "flat")],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        jaxload.Weighted(weights)


def test_a_users_sampler(key):
    np.testing.assert_array_equal(order(key, 30, 2, jax.random.permutation), order(key, 30, 2))
    batches = jaxload.epoch_iter(key, range(10), 2, epoch=0, shuffle=lambda key, n: [9, 9, 0])
    assert [batch.tolist() for batch in batches] == [[9, 9], [0]]


@pytest.mark.parametrize(
    ("rows", "error"), [([10], IndexError), ([-1], IndexError), ([0.5], TypeError), ([[0]], ValueError)]
)
def test_a_bad_sampler_fails_at_the_call(key, rows, error):
    with pytest.raises(error, match="sampler"):
        jaxload.epoch_iter(key, range(10), 2, epoch=0, shuffle=lambda key, n: rows)


def test_a_sampler_must_keep_its_length(key):
    lengths = itertools.count(3)
    with pytest.raises(ValueError, match="same number"):
        list(jaxload.step_iter(key, range(10), 3, num_steps=3, shuffle=lambda key, n: np.arange(next(lengths))))


def test_a_first_batch_needs_the_orders_of_few_short_epochs(key):
    def sampler(_, n):
        calls.append(n)
        return np.arange(n)

    calls = []
    assert next(jaxload.step_iter(key, range(22), 10, shuffle=sampler, prefetch=0)).tolist() == list(range(10))
    assert len(calls) < 10


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("first", [0, 2**32 - 20])
@pytest.mark.parametrize("shuffle", ["indexed", jaxload.BlockShuffle(3, 2), jaxload.Weighted(np.arange(22.0))])
def test_many_short_epochs_at_once_equal_each_alone(impl, first, shuffle):
    key, options = jax.random.key(2, impl=impl), {"shuffle": shuffle, "host_transform": lambda rng, x: x + rng.random()}
    steps = jaxload.step_iter(key, range(22), 11, resume=2 * first, num_steps=2 * first + 60, **options)
    alone = [flat(jaxload.epoch_iter(key, range(22), 22, epoch=first + epoch, **options)) for epoch in range(30)]
    np.testing.assert_array_equal(flat(steps), flat(alone))
