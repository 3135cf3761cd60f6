"""Named mixes, ramps, token budgets, pairs and episodes, against plain Python."""

import fractions
import itertools
import json

import jax
import numpy as np
import oracle
import pytest
from helpers import compilations, lists, mesh, ragged
from hypothesis import given
from hypothesis import strategies as st

import jaxload

KEY = jax.random.key(5)
SETS = {"web": range(23), "code": range(100, 110), "math": range(200, 207)}
shuffles = st.sampled_from(
    [True, False, "indexed", jaxload.BlockShuffle(3, 2), jaxload.BlockShuffle(3, 2, 2), jaxload.LocalShuffle(2)]
)


def rows_of(batches):
    return [batch.tolist() for batch in batches]


def resumes_and_shards(make, data):
    """`make(**options)` gives the same from any step, by count and by cursor, and in two shards."""
    batches = make()
    items, cursors = zip(*((batch.tolist(), batches.cursor) for batch in batches))
    stop = data.draw(st.integers(1, len(items)))
    for resume in stop, json.loads(json.dumps(cursors[stop - 1])):
        halves = zip(*(make(resume=resume, shard=(index, 2)) for index in range(2)))
        assert [one.tolist() + other.tolist() for one, other in halves] == list(items[stop:])
    assert make(resume=stop).rows_at(stop - 1).tolist() == items[stop - 1]
    return list(items)


@given(shuffles, st.integers(1, 60), st.data())
def test_each_named_set_keeps_its_own_order(shuffle, change, data):
    ids = jaxload.mix(
        {"code": range(10), "math": range(10, 17), "web": range(17, 40)},
        {0: {"web": 1, "math": 1}, change: {"web": 3, "code": 1}},
    )
    rows = np.array(
        resumes_and_shards(lambda **more: jaxload.step_iter(KEY, ids, 4, num_steps=30, shuffle=shuffle, **more), data)
    )
    lanes, counts = getattr(shuffle, "shards", 1), {}
    for name, first in ("code", 0), ("math", 10), ("web", 17):
        for lane, drawn in enumerate(np.split(rows - first, lanes, axis=1)):
            mine = drawn[(drawn >= 0) & (drawn < len(SETS[name]))].tolist()
            expected = oracle.endless(
                oracle.named(KEY, name), len(SETS[name]), "indexed" if shuffle is True else shuffle, lane
            )
            assert mine == list(itertools.islice(expected, len(mine)))
            counts[name] = counts.get(name, 0) + len(mine)
    assert all(abs(counts[name] - count) <= 2 * (lanes - 1) for name, count in ids.drawn(120).items())
    assert abs(counts["code"] - (120 - change) / 4) <= 2 and abs(counts["math"] - change / 2) <= 2


def test_a_cursor_holds_when_a_set_joins_later():
    def run(sets, weights, resume=0):
        mixed = jaxload.map_rows(jaxload.mix(sets, weights), lambda row: -row)
        return jaxload.step_iter(
            KEY, mixed, 4, num_steps=20, resume=resume, host_transform=lambda rng, x: x + rng.random()
        )

    before, after = {"web": 2, "math": 1}, {0: {"web": 2, "math": 1}, 40: {"web": 1, "code": 1}}
    batches = run({name: SETS[name] for name in before}, before)
    first = rows_of(itertools.islice(batches, 10))
    assert first + rows_of(run(SETS, after, batches.cursor)) == rows_of(run(SETS, after))
    for sets, weights in (SETS, {0: before, 39: {"code": 1}}), (SETS | {"web": range(24)}, after):
        with pytest.raises(ValueError, match="another key"):
            run(sets, weights, batches.cursor)


def test_a_mix_tells_what_was_in_a_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n\n{"x": 2}')
    mixed = jaxload.mix({"file": jaxload.from_jsonl(tmp_path), "array": {"x": np.array([7])}}, {"file": 1, "array": 1})
    batches = jaxload.step_iter(None, mixed, 4, shuffle=False)
    origins = {mixed.origin(row) for row in batches.rows_at(10**9)}
    assert origins == {"set 'array', row 0", f"{tmp_path}/a.jsonl, line 1", f"{tmp_path}/a.jsonl, line 3"}
    assert jaxload.mix([range(3), range(4)], [1, 3]).drawn(4 * 10**15) == [10**15, 3 * 10**15]


def test_new_lengths_compile_nothing():
    with compilations() as seen:
        list(jaxload.step_iter(KEY, jaxload.mix([range(1500 + 7 * i) for i in range(50)], [1] * 50), 100, num_steps=3))
    assert not seen


@given(shuffles, st.lists(st.tuples(st.integers(1, 4), st.sampled_from([2, 4, 6])), min_size=1, max_size=3), st.data())
def test_a_schedule_of_batch_sizes(shuffle, phases, data):
    sizes = [size for steps, size in phases for _ in range(steps)] + [phases[-1][1]] * 5
    schedule = dict(zip(itertools.accumulate([0, *(steps for steps, _ in phases)]), (size for _, size in phases)))
    items = resumes_and_shards(
        lambda **more: jaxload.step_iter(KEY, range(11), schedule, num_steps=len(sizes), shuffle=shuffle, **more), data
    )
    lanes = [oracle.endless(KEY, 11, shuffle, lane) for lane in range(getattr(shuffle, "shards", 1))]
    assert items == [[next(lane) for lane in lanes for _ in range(size // len(lanes))] for size in sizes]


@given(
    shuffles,
    st.sampled_from(["partial", "pad", "steps"]),
    st.lists(st.sampled_from([2, 4, 6, 10]), min_size=8, max_size=8),
)
def test_a_cursor_goes_on_at_the_very_next_row_under_any_batch_size(shuffle, manner, sizes):
    cursor, seen, count = jaxload.Cursor(), [], getattr(shuffle, "shards", 1)
    for size in sizes:
        options = {"shuffle": shuffle, "resume": cursor}
        if manner == "steps":
            batches = jaxload.step_iter(KEY, range(22), size, **options)
        else:
            batches = jaxload.epoch_iter(KEY, range(22), size, epoch=cursor.epoch, last_batch=manner, **options)
        batch, mask = next(batches) if manner == "pad" else (next(batches), ...)
        seen.append(np.asarray(batch)[mask].reshape(count, -1))
        cursor = batches.cursor
    for lane, rows in enumerate(np.concatenate(seen, axis=1).tolist()):
        assert rows == list(itertools.islice(oracle.endless(KEY, 22, shuffle, lane), len(rows)))


def bucketed(key, lengths, sizes, epochs):
    """Walk the order and give out each bucket when it fills; then what is left."""
    waiting, full = {width: [] for width in sizes}, []
    for epoch in range(epochs):
        for row in oracle.order(KEY, len(lengths), key is not None, epoch):
            width = min(each for each in sizes if each >= lengths[row])
            waiting[width].append(row)
            if len(waiting[width]) == sizes[width]:
                full.append(waiting[width])
                waiting[width] = []
    return full, [rows for rows in waiting.values() if rows]


@given(
    st.lists(st.integers(0, 8), min_size=1, max_size=30),
    st.sampled_from([None, 16, 29]),
    st.sampled_from([None, KEY]),
    st.data(),
)
def test_buckets_with_a_budget_in_epochs_and_in_steps(lengths, tokens, key, data):
    buckets, n = jaxload.Buckets(lengths, [2, 5, 8], tokens), len(lengths)
    sizes = {width: tokens // width // 2 * 2 if tokens else 2 for width in (2, 5, 8)}
    full, left = bucketed(key, lengths, sizes, 1)
    assert rows_of(jaxload.epoch_iter(key, range(n), 2, epoch=0, shuffle=buckets)) == full + left

    def epochs(resume):
        return [
            rows_of(jaxload.epoch_iter(key, range(n), 2, epoch=epoch, shuffle=buckets, resume=resume))
            for epoch in range(3)
        ]

    stop, everything = data.draw(st.integers(0, 3 * len(full + left) - 1)), list(itertools.chain(*epochs(0)))
    assert list(itertools.chain(*epochs(stop))) == everything[stop:]
    assert jaxload.epoch_iter(key, range(n), 2, epoch=1, shuffle=buckets).rows_at(stop).tolist() == everything[stop]
    expected = bucketed(key, lengths, sizes, 15)[0][:12]
    items = resumes_and_shards(
        lambda **more: jaxload.step_iter(key, range(n), 2, num_steps=len(expected), shuffle=buckets, **more), data
    )
    assert list(map(sorted, items)) == list(map(sorted, expected))


def test_buckets_at_a_billion_steps():
    lengths = np.arange(1000) % 9
    texts, buckets = ragged([[1] * length for length in lengths], int), jaxload.Buckets(lengths, [2, 8], 64)
    batches = jaxload.step_iter(KEY, texts, 4, shuffle=buckets, resume=10**9)
    assert batches.spec.shape in ((32, 2), (8, 8)) and (next(batches).sum(1) == lengths[batches.rows_at(10**9)]).all()


def test_buckets_pad_after_host_transform():
    lengths = np.arange(64) % 13 + 4
    data = ragged([np.ones(length) for length in lengths])

    def crop(rng, row):
        return {"crop": row[rng.integers(len(row) - 3) :][:4], "longer": np.append(row, 2), "fixed": np.ones(3)}

    buckets = jaxload.Buckets(lengths + 1, [8, 17])
    for batch in jaxload.epoch_iter(
        KEY, data, 4, epoch=0, shuffle=buckets, host_transform=crop, transform=lambda _, x: x
    ):
        assert batch["crop"].shape[1] == 4 and batch["crop"].all() and batch["fixed"].shape[1] == 3
        assert batch["longer"].shape[1] in (8, 17) and all(
            np.trim_zeros(np.asarray(row))[-1] == 2 for row in batch["longer"]
        )


def test_pad():
    rows = jaxload.from_rows(
        [{"boxes": np.ones((n, 4)), "in": {"ids": [7] * n}, "y": n} for n in (0, 2, 1)], ragged=True
    )
    batch = jaxload.pad(rows, {"boxes": 3, "in.ids": 2}, {"in.ids": -1})[:]
    assert batch["boxes"].sum((1, 2)).tolist() == [0, 8, 4] and batch["in"]["ids"].tolist() == [
        [-1, -1],
        [7, 7],
        [7, -1],
    ]
    assert next(jaxload.step_iter(KEY, jaxload.pad(jaxload.mix([rows], [1]), 2), 5))["boxes"].shape == (5, 2, 4)
    with pytest.raises(ValueError, match="'boxes' has 2 values at row 1"):
        jaxload.pad(rows, 1)[:]


documents = st.lists(st.integers(0, 12), max_size=40)


@given(documents, st.booleans(), st.data())
def test_packed_pairs_hold_every_pair_once_and_together(lengths, keyed, data):
    pairs = [(length, data.draw(st.integers(0, 12))) for length in lengths]
    leaves = {
        name: ragged([[i + 1] * pair[side] for i, pair in enumerate(pairs)], int) for side, name in enumerate("ab")
    }
    found = []
    for row in jaxload.pack(leaves, {"a": 10, "b": 7}, truncate=True, pad={"b": -100}, key=KEY if keyed else None):
        assert (row["a"][row["a_segment_ids"] == 0] == 0).all() and (row["b"][row["b_segment_ids"] == 0] == -100).all()
        for segment in range(1, max(row["a_segment_ids"].max(), row["b_segment_ids"].max()) + 1):
            a, b = (row[f"{name}_segment_ids"] == segment for name in "ab")
            assert row["a_positions"][a].tolist() == list(range(a.sum()))
            found.append((*{*row["a"][a], *row["b"][b]}, a.sum(), b.sum()))
    assert sorted(found) == [(i + 1, min(a, 10), min(b, 7)) for i, (a, b) in enumerate(pairs) if a or b]


def test_a_key_scrambles_packed_rows_and_their_companions():
    lengths = np.random.default_rng(0).permutation(np.arange(1, 800))  # all different, so no two can simply swap
    texts = ragged([[length] * length for length in lengths], np.int16)
    plain, one, other = (jaxload.pack(texts, 1024, key=key)[:]["tokens"] for key in (None, KEY, jax.random.key(6)))
    assert len({frozenset(row) for row in one} & {frozenset(row) for row in other}) < len(one) / 2
    assert np.sort(one, None)[-lengths.sum() :].tolist() == np.sort(plain, None)[-lengths.sum() :].tolist()
    assert abs(np.corrcoef(one[:, 0], range(len(one)))[0, 1]) < 0.2 and len(one) < 1.03 * len(plain)


@given(documents.filter(any), st.integers(1, 20), st.booleans(), st.data())
def test_concat_split(tmp_path_factory, monkeypatch, lengths, length, cached, data):
    monkeypatch.setattr("jaxload._cache.caches.PART_BYTES", 1000)
    overlap, ids = data.draw(st.integers(0, length - 1)), [i for i, count in enumerate(lengths) for _ in range(count)]
    leaves = {
        "tokens": ragged([[i + 1] * n for i, n in enumerate(lengths)], int),
        "mask": ragged([[True] * n for n in lengths], bool),
    }
    source = jaxload.concat_split(
        jaxload.cache(leaves, tmp_path_factory.mktemp("cache")) if cached else leaves, length, overlap=overlap
    )
    expected = {name: [] for name in source.spec}
    for start in range(0, max(1, len(ids) - overlap), length - overlap):
        pieces = [list(same) for _, same in itertools.groupby(ids[start : start + length])]
        cells = [
            (True, place, number, id_ + 1) for number, piece in enumerate(pieces, 1) for place, id_ in enumerate(piece)
        ]
        for rows, values in zip(expected.values(), zip(*cells)):
            rows.append([*values, *[0] * (length - len(cells))])
    assert lists(source[:]) == expected and list(expected) == ["mask", "positions", "segment_ids", "tokens"]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 5), st.integers(1, 4))
def test_no_window_crosses_from_one_episode_to_the_next(episodes, length, stride):
    groups, bounds = np.repeat(np.arange(len(episodes)) % 2, episodes), np.cumsum([0, *episodes])
    expected = [
        list(range(at, at + length)) for a, b in itertools.pairwise(bounds) for at in range(a, b - length + 1, stride)
    ]
    if expected:
        assert jaxload.windows(range(len(groups)), length, stride, groups=groups)[:].tolist() == expected
    else:
        with pytest.raises(ValueError, match=f"longest group has {max(episodes)} rows.*no window of {length}"):
            jaxload.windows(range(len(groups)), length, stride, groups=groups)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxload.mix(SETS, {0: {"web": 1}, 9: {"wbe": 1}}), "weight for 'wbe'"),
        (lambda: jaxload.mix(SETS, [1, 1, 1]), "dict by name"),
        (lambda: jaxload.mix(SETS, {5: {"web": 1}}), "from row 0"),
        (lambda: jaxload.step_iter(KEY, range(9), {1: 4}), "begin at step 0"),
        (
            lambda: jaxload.step_iter(
                KEY, range(9), {0: 4, 99: 6}, sharding=jax.NamedSharding(mesh("auto"), jax.P("d"))
            ),
            "4 devices.* 6",
        ),
        (lambda: jaxload.step_iter(KEY, range(1), 4, shuffle=jaxload.Buckets([1], [4, 8], tokens=31)), "at least 32"),
        (
            lambda: jaxload.step_iter(KEY, jaxload.mix([range(1)], [1]), 4, shuffle=jaxload.Buckets([1], [4])),
            "cannot be bucketed",
        ),
        (lambda: jaxload.windows(range(9), 2, groups=np.zeros(8)), "each of the 9 rows"),
        (lambda: jaxload.pack({"a": ragged([[1]]), "b": ragged([[1]])}, {"a": 4}), "a length for each"),
        (lambda: jaxload.pack(ragged([[1]], np.uint16), 4, pad={"tokens": -100}), "uint16.*-100"),
        (lambda: jaxload.pad({"x": range(3)}, {"y": 4}), "'y'"),
        (lambda: jaxload.concat_split(ragged([[1]]), 4, overlap=4), "less than length"),
        (lambda: jaxload.where(range(3), lambda x: x), "3 bools"),
        (lambda: jaxload.Weighted({0: 1, 1: 2}), "not the dict"),
    ],
)
def test_bad_input_raises_at_the_call(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_rounding_in_a_long_schedule_changes_no_order(monkeypatch):
    def phases():
        return jaxload.mix([range(9)] * 3, {100 * phase: [phase + 1, 300, 7] for phase in range(1000)})._schedule.phases

    rounded = phases()
    monkeypatch.setattr("jaxload._order.mixture._FINEST", float("inf"))
    monkeypatch.setattr("jaxload._order.mixture._HALF", fractions.Fraction(1, 2))
    assert rounded == phases()
