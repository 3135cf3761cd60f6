"""Every entry point against a few lines of plain Python, in oracle.py and here."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import Recorder, mesh
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxload

KEY = jax.random.key(11)
EPOCHS = 3


@st.composite
def cases(draw):
    count = draw(st.sampled_from([1, 2, 4]))
    shape = (count * draw(st.integers(1, 3)), *draw(st.lists(st.integers(1, 3), max_size=1)))
    n = draw(st.integers(int(np.prod(shape)), 70))
    shuffles = [True, False, "indexed", jaxload.BlockShuffle(4, 2), jaxload.Weighted(np.arange(n) % 3 + 1.0)]
    shuffles += [jaxload.BlockShuffle(4, 2, count)]
    shuffle = draw(st.sampled_from([*shuffles, jax.random.permutation, jaxload.LocalShuffle(count)]))
    if hasattr(shuffle, "shards"):
        n -= n % count
    return n, shape, shuffle, (draw(st.integers(0, count - 1)), count)


def whole_order(n, shuffle, epoch):
    """A lane's rows are a column."""
    return np.array(oracle.order(KEY, n, shuffle, epoch)).reshape(-1, getattr(shuffle, "shards", 1))


def cut(rows, shape, shard):
    return np.split(rows.T.reshape(*shape[:-1], -1), shard[1])[shard[0]]


def expected_epoch(n, shape, shuffle, shard, epoch, last_batch):
    """None if the last batch cannot be made."""
    rows, items = whole_order(n, shuffle, epoch), []
    size = int(np.prod(shape)) // rows.shape[1]
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        if last_batch == "pad":
            real = np.broadcast_to(np.arange(size)[:, None] < len(part), (size, rows.shape[1]))
            items.append((cut(part[np.arange(size) % len(part)], shape, shard), cut(real, shape, shard)))
        elif len(part) == size or last_batch == "partial":
            if part.size % (shape[0] if len(shape) > 1 else shard[1]):
                return None
            items.append(cut(part, shape, shard))
    return items


def plain(items):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), list(items))


def leaf_of(kind, n):
    return {"range": range, "numpy": np.arange, "jax": jnp.arange, "source": Recorder}[kind](n)


kinds = st.sampled_from(["range", "numpy", "jax", "source"])


@settings(max_examples=150)
@given(cases(), st.sampled_from(["partial", "drop", "pad"]), kinds, st.sampled_from([None, 0, 1, 7]), st.data())
def test_epochs(case, last_batch, kind, prefetch, data):
    n, shape, shuffle, shard = case
    options = {"shuffle": shuffle, "last_batch": last_batch, "shard": shard}

    def run(resume):
        for epoch in range(EPOCHS):
            batches = jaxload.epoch_iter(
                KEY, leaf_of(kind, n), shape, epoch=epoch, resume=resume, prefetch=prefetch, **options
            )
            yield from ((item, batches.cursor) for item in batches)

    epochs = [expected_epoch(n, shape, shuffle, shard, epoch, last_batch) for epoch in range(EPOCHS)]
    if epochs[0] is None:
        with pytest.raises(ValueError, match='evenly.*"pad".*"drop"'):
            jaxload.epoch_iter(KEY, range(n), shape, epoch=0, **options)
        return
    expected = plain(item for items in epochs for item in items)
    items, cursors = zip(*run(0))
    assert plain(items) == expected
    stop = data.draw(st.integers(1, len(expected)))
    batches = jaxload.epoch_iter(KEY, range(n), shape, epoch=0, **options)
    assert np.split(batches.rows_at(stop - 1), shard[1])[shard[0]].tolist() == (
        expected[stop - 1][0] if last_batch == "pad" else expected[stop - 1]
    )
    for resume in stop, json.loads(json.dumps(cursors[stop - 1])):
        assert plain(item for item, _ in run(resume)) == expected[stop:]
    if last_batch != "partial":
        rows, mask = jaxload.epoch_indices(KEY, n, shape, epoch=1, **options)
        assert plain(zip(rows, mask) if last_batch == "pad" else rows) == plain(epochs[1])


@settings(max_examples=20)
@example((6, (2,), jaxload.BlockShuffle(4, 2, 2), (0, 2)), "drop", False, "explicit")
@given(cases(), st.sampled_from(["drop", "pad"]), st.booleans(), st.sampled_from([None, "explicit", "auto"]))
def test_scan_epoch(case, last_batch, traced, axes):
    n, shape, shuffle, (_, count) = case
    sharding = axes and jax.NamedSharding(mesh(axes, (count, 2)), jax.P("d"))
    options = {"shuffle": shuffle, "last_batch": last_batch, "sharding": sharding}

    def scan(key, epoch):
        return jaxload.scan_epoch(key, np.arange(n), shape, lambda c, x: (c, x), None, epoch=epoch, **options)[1]

    ys = jax.tree.map(np.asarray, (jax.jit(scan) if traced else scan)(KEY, 2))
    expected = plain(expected_epoch(n, shape, shuffle, (0, 1), 2, last_batch))
    assert plain(zip(*ys) if last_batch == "pad" else ys) == expected
    assert plain(jaxload.epoch_iter(KEY, range(n), shape, epoch=2, **options)) == expected


@settings(max_examples=60)
@given(cases(), kinds, st.data())
def test_steps(case, kind, data):
    n, shape, shuffle, shard = case
    rows = np.concatenate([whole_order(n, shuffle, epoch) for epoch in range(EPOCHS)])
    size = int(np.prod(shape)) // rows.shape[1]
    expected = plain(cut(rows[start : start + size], shape, shard) for start in range(0, len(rows) - size + 1, size))
    arguments, options = (KEY, leaf_of(kind, n), shape), {"shuffle": shuffle, "shard": shard}
    batches = jaxload.step_iter(*arguments, num_steps=len(expected), **options)
    step = data.draw(st.integers(0, len(expected) - 1))
    assert plain(next(batches) for _ in range(step)) == expected[:step]
    for resume in step, batches.cursor._asdict():
        assert (
            plain(jaxload.step_iter(*arguments, num_steps=len(expected), resume=resume, **options)) == expected[step:]
        )
    whole = rows[step * size :][:size].T.reshape(shape)
    assert batches.rows_at(step).tolist() == whole.tolist()
    assert jaxload.batch_at(*arguments, step=step, **options).tolist() == expected[step]
    if kind == "jax" and shuffle is not True and not callable(shuffle):
        traced = jax.jit(lambda key, x, step: jaxload.batch_at(key, x, shape, step=step, **options))
        assert traced(*arguments[:2], step).tolist() == expected[step]


@given(st.sampled_from(["mix", "pack", "buckets", "stream"]), st.integers(0, 99), st.integers(1, 3), st.data())
def test_plans_for_text_shard_and_resume(tmp_path_factory, kind, seed, each, data):
    lengths = np.random.default_rng(seed).integers(1, 9, 40)
    documents = jaxload.from_rows([[index + 1] * length for index, length in enumerate(lengths)], ragged=True)
    path = tmp_path_factory.mktemp("stream") / "numbers.txt"
    path.write_text("\n".join(map(str, range(25))))

    def make(**options):
        if kind == "mix":
            mixed = jaxload.mix([range(5), range(100, 130), range(200, 203)], {0: lengths[:3], seed + 1: lengths[3:6]})
            return jaxload.step_iter(KEY, mixed, 2 * each, num_steps=30, **options)
        if kind == "stream":
            return jaxload.stream_iter(KEY, path, 2 * each, epoch=0, num_steps=30, buffer_size=5, **options)
        source, shuffle = (documents, jaxload.Buckets(lengths, [2, 5, 8]))
        if kind == "pack":
            source, shuffle = jaxload.pack(documents, 8), True
        return jaxload.epoch_iter(KEY, source, 2 * each, epoch=0, shuffle=shuffle, last_batch="pad", **options)

    batches = make()
    items, cursors = zip(*((item, batches.cursor) for item in batches))
    stop = data.draw(st.integers(1, len(items)))
    for resume in stop, list(cursors[stop - 1]):
        assert plain(make(resume=resume, threads=0)) == plain(items[stop:])
        if kind != "stream":
            halves = zip(*(make(resume=resume, shard=(index, 2)) for index in range(2)))
            assert plain(jax.tree.map(lambda *x: np.concatenate(x), *pair) for pair in halves) == plain(items[stop:])
