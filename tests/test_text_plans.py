"""Mixtures, packing and buckets."""

import itertools
import json

import jax
import numpy as np
import pytest
from helpers import compilations, flat, lists, ragged
from hypothesis import given
from hypothesis import strategies as st

import jaxload
from jaxload._order.mixture import Schedule

KEY = jax.random.key(2)
weight = st.one_of(st.just(0.0), st.floats(1e-4, 1), st.integers(1, 50))


def sets_drawn(weights, sets, draws):
    which = np.empty(len(draws), int)
    for index, places, _ in Schedule(weights, sets).deal(draws):
        which[places] = index
    return which


@given(
    st.integers(1, 12).flatmap(
        lambda k: st.lists(st.lists(weight, min_size=k, max_size=k).filter(any), min_size=1, max_size=40)
    ),
    st.integers(1, 90),
)
def test_every_prefix_of_a_mix_is_in_proportion(phases, length):
    shares = np.array(phases) / np.sum(phases, 1, keepdims=True)
    shares = shares[np.minimum(np.arange(4000) // length, len(phases) - 1)]
    which = sets_drawn({index * length: phase for index, phase in enumerate(phases)}, len(phases[0]), np.arange(4000))
    assert shares[np.arange(4000), which].all()
    assert np.abs(np.cumsum(np.eye(len(phases[0]))[which] - shares, 0)).max() < 2


def test_a_tiny_weight_gets_its_share_however_many_phases():
    for weights in {0: [1, 1e-5]}, {start: [1, 1e-5] for start in range(0, 10**6, 1000)}:
        assert sets_drawn(weights, 2, np.arange(10**6)).sum() == 10


@pytest.mark.parametrize("shuffle", [True, "indexed", jaxload.BlockShuffle(3, 2)])
def test_each_set_goes_through_its_own_epochs(shuffle):
    mixed = jaxload.mix([range(10), range(100, 110), range(200, 237)], {0: [3, 1, 2], 100: [1, 1, 1]})
    rows = flat(jaxload.step_iter(KEY, mixed, 16, num_steps=40, shuffle=shuffle))
    epochs = []
    for index, size in enumerate([10, 10, 37]):
        mine = rows[rows // 100 == index] % 100
        epochs += mine[: len(mine) // size * size].reshape(-1, size).tolist()
    assert all(sorted(epoch) == list(range(len(epoch))) for epoch in epochs)
    assert len(set(map(tuple, epochs))) >= len(epochs) - 1 > 40
    assert jaxload.batch_at(KEY, mixed, 16, step=33, shuffle=shuffle).tolist() == rows[528:544].tolist()


def test_a_mix_at_a_billion_steps():
    mixed = jaxload.mix([range(1000), range(1000, 2001)], [1, 3])
    batch = np.asarray(jaxload.batch_at(None, mixed, 4096, step=10**9, shuffle=False))
    assert batch[batch < 1000].tolist() == [(1024 * 10**9 + index) % 1000 for index in range(1024)]
    assert batch[batch >= 1000].tolist() == [1000 + (3072 * 10**9 + index) % 1001 for index in range(3072)]


def test_a_cursor_holds_when_only_later_phases_change():
    def run(weights, resume=0):
        return jaxload.step_iter(KEY, jaxload.mix([range(9), range(10, 30)], weights), 4, num_steps=12, resume=resume)

    batches, later = run({0: [1, 2], 40: [1, 0]}), {0: [1, 2], 20: [5, 1]}
    first = list(itertools.islice(batches, 5))
    assert flat([*first, *run(later, batches.cursor)]).tolist() == flat(run(later)).tolist()
    with pytest.raises(ValueError, match="another key"):
        run({0: [1, 2], 19: [5, 1]}, batches.cursor)


@pytest.mark.parametrize(
    ("datas", "weights", "message"),
    [
        ([range(3), range(0)], [1, 1], "Set 1"),
        ([range(3)], [1, 1], "2 weights for 1"),
        ([range(3)], {5: [1]}, "from row 0"),
        ([range(3)], [-1], "negative"),
        ([range(3), np.zeros((3, 2))], [1, 1], "set 0.*set 1"),
    ],
)
def test_bad_mixes(datas, weights, message):
    with pytest.raises(ValueError, match=message):
        jaxload.mix(datas, weights)


def test_pack_example():
    assert lists(jaxload.pack(ragged([[1, 2, 3], [4, 5]]), 6)[:]) == {
        "tokens": [[1, 2, 3, 4, 5, 0]],
        "segment_ids": [[1, 1, 1, 2, 2, 0]],
        "positions": [[0, 1, 2, 0, 1, 0]],
    }


@given(st.lists(st.lists(st.integers(0, 2), max_size=20), max_size=60), st.integers(1, 30))
def test_pack_holds_every_token_once(documents, length):
    tokens = ragged(documents, np.int16)
    owners = ragged([np.full((len(document), 2), index) for index, document in enumerate(documents)])
    split = any(len(document) > length for document in documents)
    packed, found = jaxload.pack({"tokens": tokens, "owner": owners}, length, split=split), []
    for row in packed:
        assert row["tokens"].dtype == np.int16 and row["segment_ids"][0] == 1
        assert not any(leaf[row["segment_ids"] == 0].any() for leaf in row.values())
        for segment in range(1, row["segment_ids"].max() + 1):
            here = row["segment_ids"] == segment
            assert row["positions"][here].tolist() == list(range(here.sum()))
            found.append((*set(row["owner"][here].flat), row["tokens"][here].tolist()))
    pieces = [(i, doc[at : at + length]) for i, doc in enumerate(documents) for at in range(0, len(doc), length)]
    assert sorted(found) == sorted(pieces)


@pytest.mark.parametrize(
    ("median", "sigma", "length"), [(300, 1, 2048), (150, 0.5, 512), (600, 0.3, 2048), (1000, 1.2, 8192)]
)
def test_pack_is_over_99_percent_full(median, sigma, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), sigma, 20_000).astype(int).clip(1, length)
    zeros = np.zeros(length, np.int8)
    assert sizes.sum() / (len(jaxload.pack(ragged([zeros[:size] for size in sizes]), length)) * length) > 0.99


def test_pack_from_files(tmp_path):
    documents = [[index] * (index % 5) for index in range(30)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"tokens": document}) for document in documents))
    source = jaxload.from_jsonl(tmp_path / "a.jsonl")
    for data in source, jaxload.subset(jaxload.cache(source, tmp_path / "cache"), range(30)):
        assert lists(jaxload.pack(data, 7)[:]) == lists(jaxload.pack(ragged(documents, int), 7)[:])


def test_bad_documents():
    with pytest.raises(ValueError, match="Document 1 has 3 tokens.*split=True"):
        jaxload.pack(ragged([[1], [1, 2, 3]]), 2)
    with pytest.raises(ValueError, match="Document 1 has 2 tokens, but its 'b' has 1"):
        jaxload.pack({"a": ragged([[1], [1, 2]]), "b": ragged([[1], [1]])}, 4)[:]
    with pytest.raises(TypeError, match="array for each document"):
        jaxload.pack({"tokens": ragged([[1]]), "label": np.arange(1)}, 4)
    with pytest.raises(TypeError, match="from_rows"):
        jaxload.pack([np.arange(2), np.arange(2)], 4)
    with pytest.raises(ValueError, match="'positions'"):
        jaxload.pack({"positions": ragged([[1]])}, 4)


LENGTHS = np.random.default_rng(0).integers(0, 17, 103)
TEXTS = {"id": np.arange(103), "tokens": ragged([[index + 1] * length for index, length in enumerate(LENGTHS)], int)}


@pytest.mark.parametrize("last_batch", ["partial", "drop", "pad"])
def test_buckets(last_batch):
    buckets, seen = jaxload.Buckets(LENGTHS, [4, 8, 16]), []
    batches = jaxload.epoch_iter(KEY, TEXTS, 5, epoch=0, shuffle=buckets, last_batch=last_batch)
    for item in batches:
        batch, mask = jax.tree.map(np.asarray, item if last_batch == "pad" else (item, item["id"] >= 0))
        width = batch["tokens"].shape[1]
        assert {next(edge for edge in (4, 8, 16) if length <= edge) for length in LENGTHS[batch["id"]]} == {width}
        assert (batch["tokens"] == (batch["id"][:, None] + 1) * (np.arange(width) < LENGTHS[batch["id"], None])).all()
        seen += batch["id"][mask].tolist()
    left = (np.bincount(np.searchsorted([4, 8], LENGTHS)) % 5).sum() if last_batch == "drop" else 0
    assert len(seen) == len(set(seen)) == 103 - left and len(batches) == batches.stats.batches


def test_a_step_compiles_once_for_each_bucket():
    options = {"shuffle": jaxload.Buckets(LENGTHS, [4, 8, 16]), "last_batch": "pad"}
    items = [item for epoch in range(2) for item in jaxload.epoch_iter(KEY, TEXTS, 5, epoch=epoch, **options)]
    step = jax.jit(lambda item: item[0]["tokens"].sum())
    with compilations() as seen:
        list(map(step, items))
        list(jaxload.epoch_iter(KEY, TEXTS, 5, epoch=2, **options))
    assert len(seen) == 3


def test_bad_buckets():
    with pytest.raises(ValueError, match="Row 1 has length 9.*8"):
        jaxload.Buckets([1, 9], [4, 8])
    for boundaries in [8, 4], [], [0], [1.5]:
        with pytest.raises(ValueError, match="rising"):
            jaxload.Buckets([1], boundaries)
    with pytest.raises(ValueError, match="epoch_iter and step_iter"):
        jaxload.epoch_indices(KEY, 103, 5, epoch=0, shuffle=jaxload.Buckets(LENGTHS, [16]))
    with pytest.raises(ValueError, match=r"data\['tokens'\] has a row of length"):
        list(jaxload.epoch_iter(KEY, TEXTS, 5, epoch=0, shuffle=jaxload.Buckets(LENGTHS // 2, [8])))
    batches = jaxload.epoch_iter(KEY, TEXTS, 5, epoch=0, shuffle=jaxload.Buckets(LENGTHS, [8, 16]))
    with pytest.raises(ValueError, match="another key"):
        jaxload.epoch_iter(KEY, TEXTS, 4, epoch=0, shuffle=jaxload.Buckets(LENGTHS, [8, 16]), resume=batches.cursor)


def test_buckets_with_a_host_transform():
    options = {"shuffle": jaxload.Buckets(LENGTHS, [4, 16]), "host_transform": lambda _, row: -row["tokens"]}
    assert {batch.shape[1] for batch in jaxload.epoch_iter(KEY, TEXTS, 5, epoch=0, **options)} == {4, 16}
