"""Documents that fill many rows of `pack` or `concat_split`."""

import numpy as np
import pytest
import servers
import writers
from helpers import lists, ragged

import jaxload

LENGTHS = [3, 200, 0, 41, 8, 97, 33, 5, 64]
DOCUMENTS = ragged([np.arange(length, dtype=np.int32) + 1000 * at for at, length in enumerate(LENGTHS)])
CUTS = {
    "concat_split": lambda documents: jaxload.concat_split(documents, 8, overlap=1),
    "split": lambda documents: jaxload.pack(documents, 8, split=True),
    "truncate": lambda documents: jaxload.pack(documents, 8, truncate=True),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("kind", ["cache", "leaves", "megatron", "computed"])
def test_they_give_what_short_ones_would(tmp_path, monkeypatch, cut, kind):
    source = {
        "cache": lambda: jaxload.cache(DOCUMENTS, tmp_path),
        "leaves": lambda: jaxload.cache({"a": DOCUMENTS, "b": -DOCUMENTS}, tmp_path),
        "megatron": lambda: jaxload.from_megatron(writers.megatron(tmp_path / "a", [[each] for each in DOCUMENTS])),
        "computed": lambda: jaxload.map_rows(DOCUMENTS, np.negative, ragged=True),
    }[kind]()
    documents = jaxload.concat([jaxload.subset(source, [5, 0, 1, 5]), source, jaxload.subset(source, range(2, 7))])
    documents = jaxload.concat([source[:2], documents, jaxload.subset(source[:], [])])
    monkeypatch.setattr("jaxload._views.cutting._HELD", 150)
    rows = cut(documents)
    ids = np.random.default_rng(0).integers(len(rows), size=200)
    got = rows[ids]
    monkeypatch.setattr("jaxload._views.cutting._LONG", 1000)
    assert lists(got) == lists(cut(documents)[ids])


@pytest.mark.parametrize("cut", [CUTS["concat_split"], CUTS["split"]])
def test_only_the_piece_of_a_stored_one_is_fetched(tmp_path, cut):
    jaxload.cache(ragged([np.arange(10**6, dtype=np.int32)] * 2), tmp_path / "cache")
    with servers.serving(tmp_path) as server:
        rows = cut(jaxload.concat([jaxload.subset(jaxload.from_cache(f"{server.url}/cache"), [1]), DOCUMENTS[:1]]))
        server.sent.clear()
        tokens = rows[1000]["tokens"]
        assert (np.diff(tokens) == 1).all() and server.sent.total() < 2**19


@pytest.mark.parametrize("cut", [CUTS["concat_split"], CUTS["split"]])
def test_a_computed_one_is_made_once_for_a_read(cut):
    calls = []
    rows = cut(jaxload.map_rows(range(2), lambda row: calls.append(row) or np.arange(400), ragged=True))
    calls.clear()
    assert rows[:-1]["tokens"].max() == 399 and sorted(calls) == [0, 1]


def test_leaves_that_differ_in_length_are_refused(tmp_path):
    uneven = jaxload.cache({"a": ragged([np.ones(100)] * 2), "b": ragged([np.ones(101), np.ones(99)])}, tmp_path)
    with pytest.raises(ValueError, match="Document 0 has 100 tokens, but its 'b' has 101"):
        jaxload.concat_split(jaxload.subset(uneven, [0, 1]), 8)[1]
