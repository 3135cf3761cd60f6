"""Columns of one source that stand side by side in the data, or that `where` asks for."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import servers
import writers
from helpers import Recorder, assert_serves, flat
from hypothesis import given
from hypothesis import strategies as st

import jaxload

N = 24
TABLE = {"a": np.arange(N), "b": np.arange(N) / 2, "c": np.array([f"row {row}" for row in range(N)], object)}
VIEWS = {
    "subset": lambda data: jaxload.subset(data, np.arange(len(data))[::-1]),
    "split": lambda data: jaxload.split_rows(jax.random.key(1), data, [0.75, 0.25])[0],
    "concat": lambda data: jaxload.concat([data, jaxload.subset(data, range(0)), jaxload.subset(data, range(3))]),
    "windows": lambda data: jaxload.windows(data, 2, 1),
    "map": lambda data: jaxload.map_batches(data, lambda batch: batch),
}


class Own(jaxload.Source):
    def __init__(self):
        self.asked = []

    def __len__(self):
        return N

    def take(self, rows):
        self.asked += rows.tolist()
        return {name: column[rows] for name, column in TABLE.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("columns"), pd.DataFrame(TABLE)
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "a.parquet", row_group_size=10)
    members = [(f"{row}.{name}", str(TABLE[name][row]).encode()) for row in range(N) for name in TABLE]
    writers.tar(folder / "a.tar", members)
    return folder


@pytest.fixture(scope="module")
def sources(folder):
    read = {"csv": jaxload.from_csv, "jsonl": jaxload.from_jsonl, "parquet": jaxload.from_parquet}
    records = jaxload.from_tfrecord(Path(__file__).parent / "stored/tensorflow", ["id", "tokens", "pair"])
    others = [jaxload.from_tar(folder / "a.tar"), records, jaxload.from_arrow(pd.DataFrame(TABLE)), Own()]
    return [function(folder / f"a.{suffix}") for suffix, function in read.items()] + others


@pytest.mark.parametrize("which", range(7))
@given(
    views=st.lists(st.sampled_from(list(VIEWS)), max_size=2), picks=st.lists(st.integers(0, 3), min_size=1, max_size=5)
)
def test_any_columns_equal_those_of_the_whole(sources, which, views, picks):
    source = sources[which]
    for view in views:
        source = VIEWS[view](source)
    names = [list(source.spec)[pick % len(source.spec)] for pick in picks]
    data = jaxload.concat([(source[names[0]], range(len(source)), [source[name] for name in names[1:]])])
    rows = np.array([2, 0, 2, 1])
    got, whole = data[rows], source[rows]
    wanted = whole[names[0]], rows, [whole[name] for name in names[1:]]
    assert repr(got) == repr(wanted)  # which shows the dtypes too
    leaves = jax.tree.leaves(got)
    assert not any(np.shares_memory(leaf, other) for place, leaf in enumerate(leaves) for other in leaves[:place])


@pytest.mark.parametrize("view", [lambda data: data, VIEWS["subset"], lambda data: jaxload.concat([data, data])])
@pytest.mark.parametrize("options", [{}, {"host_transform": lambda _, row: row}])
def test_a_function_runs_once_for_all_its_columns(key, view, options):
    calls = []
    mapped = view(jaxload.map_rows(range(N), lambda row: calls.append(row) or {"x": row, "y": -row, "z": 0}))
    with jaxload.epoch_iter(key, (mapped["x"], mapped["y"]), 1, epoch=0, prefetch=0, **options) as batches:
        next(batches)
        calls.clear()
        x, y = flat(batches)
    assert calls == x.tolist() == (-y).tolist()


def test_a_users_source_is_asked_once_for_all_its_columns(key):
    own = Own()
    with jaxload.epoch_iter(key, (own["a"], own["b"]), 4, epoch=0, prefetch=0) as batches:
        next(batches)
        own.asked.clear()
        rest, _ = flat(batches)
    assert own.asked == rest.tolist()


@pytest.mark.parametrize("read", [jaxload.from_csv, jaxload.from_jsonl])
def test_a_table_of_text_is_fetched_once_for_all_columns_and_epochs(folder, key, tmp_path, read):
    name = f"a.{read.__name__.removeprefix('from_')}"
    with servers.serving(folder) as server:
        for passes in 0, 1:  # the first opening makes the index, and keeps what it has parsed
            table = read(f"{server.url}/{name}", index=tmp_path)
            server.requests.clear()
            for _ in range(2):
                assert_serves((table["b"], table["a"]), (TABLE["b"], TABLE["a"]))
            assert len(server.requests) == passes


def test_a_samples_members_share_a_request(folder):
    with servers.serving(folder) as server:
        samples = jaxload.from_tar(f"{server.url}/a.tar")
        pairs = jaxload.concat([(samples["b"], samples["a"])])
        server.requests.clear()
        assert pairs[5] == (b"2.5", b"5") and len(server.requests) == 1


def test_columns_in_workers_and_pickles(folder):
    table = jaxload.subset(jaxload.from_csv(folder / "a.csv"), range(20))
    mapped = jaxload.map_rows(table, lambda row: {"x": row["a"], "y": 2 * row["a"]})
    wanted = TABLE["a"][:20], TABLE["b"][:20]
    assert_serves((mapped["y"], table["a"], mapped["x"], table["b"]), (2 * wanted[0], wanted[0], *wanted), workers=1)
    assert_serves(pickle.loads(pickle.dumps(jaxload.concat([(table["a"], table["b"])]))), wanted)


def without_c(batch):
    try:
        return batch["c"] != "row 20"
    except Exception:
        return batch["a"] < 0


def changing(batch):
    batch["a"][:] += 1
    return batch["a"] == 21


@pytest.mark.parametrize(
    ("fn", "reads_c"),
    [
        (lambda batch: batch["a"] > 20, False),
        (lambda batch: batch["a"] + batch["b"] > 20, False),
        (changing, False),
        (lambda batch: batch["a"] > 3 if 20 not in batch["a"] else without_c(batch), True),
        (lambda batch: batch["a"] > 3 if 20 not in batch["a"] else batch.get("c", batch["a"]) == "row 20", True),
        (lambda batch: batch["a"] > (20 if isinstance(batch, dict) else 0), True),
        (lambda batch: batch["a"] > (20 if "c" in batch else 0), True),
        (lambda batch: batch["a"] > len(batch), True),
        (lambda batch: batch["a"] > len(f"{batch}"[:20]), True),
        (lambda batch: jax.tree.map(np.copy, batch)["a"] > 20, True),
        (lambda batch: pd.DataFrame(batch).eval("a > 20"), True),
    ],
)
def test_where_reads_only_the_columns_that_its_function_looks_up(fn, reads_c):
    ids = Recorder(N)
    data = {"a": TABLE["a"], "b": TABLE["b"], "c": jaxload.map_batches(ids, TABLE["c"].take)}
    kept = jaxload.where(data, fn)
    assert (N - 1 in np.concatenate(ids.asked)) == reads_c
    blocks = [{name: column[rows].copy() for name, column in TABLE.items()} for rows in (slice(16), slice(16, None))]
    assert kept["a"][:].tolist() == np.flatnonzero(np.concatenate(list(map(fn, blocks)))).tolist()


@pytest.mark.parametrize("late", [lambda batch: None, lambda batch: batch["b"], len, lambda batch: batch.get("b")])
def test_where_shows_its_function_each_row_once(late):
    seen = []

    def note(batch):
        for value in batch["a"]:
            seen.append(value)
            late(batch)
        return batch["a"] > 3

    assert len(jaxload.where(TABLE, note)) == N - 4 and sorted(seen) == list(range(N))


def test_where_names_a_column_that_is_not_there():
    with pytest.raises(KeyError, match="'d'"):
        jaxload.where(TABLE, lambda batch: batch["d"] > 0)


def test_where_looks_into_tuples_and_nested_dicts():
    ids = Recorder(N)
    inner = jaxload.subset({"a": TABLE["a"], "c": jaxload.map_batches(ids, TABLE["c"].take)}, range(N))
    assert jaxload.where((inner, TABLE["b"]), lambda x: x[0]["a"] + x[-1] > 32)[:][1].tolist() == [11, 11.5]
    assert set(np.concatenate(ids.asked).tolist()) == {0, 22, 23}
    assert len(jaxload.where((TABLE["a"], TABLE["b"]), lambda x: np.add(*x) > 32)) == 2


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda table: table["a"] == 3, "jaxload.where"),
        (lambda table: table["c"] != "row 1", "jaxload.where"),
        (lambda table: jax.numpy.arange(N) == table["a"], "jaxload.where"),
        (lambda table: table[False], "row ids"),
        (lambda table: table[0, 1], "row ids"),
        (lambda table: table[["a", "b"]], "one name"),
        (lambda table: jaxload.stream_iter(None, table["c"], 2, shuffle=False), "epoch_iter"),
    ],
)
def test_the_habits_of_pandas_and_numpy_are_refused(mistake, remedy):
    with pytest.raises(TypeError, match=remedy):
        mistake(jaxload.concat([TABLE]))


def test_in_asks_for_a_column_or_else_a_row():
    own = Own()
    assert "a" in own and "d" not in own and own.asked == [0]
    assert 5 in own["a"] and N not in own["a"] and own in {own} and own != Own()
