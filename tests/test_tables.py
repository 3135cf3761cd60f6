import datetime
import decimal
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_serves, flat, lists, ragged
from hypothesis import example, given
from hypothesis import strategies as st

import jaxload

N = 30
COLUMNS = {
    "id": list(range(N)),
    "x": [index / 2 for index in range(N)],
    "flag": [index % 2 == 0 for index in range(N)],
    "text": [None if index == 4 else "é" * (index % 3) for index in range(N)],
    "blob": [bytes(index % 3) for index in range(N)],
    "pair": [[index, -index] for index in range(N)],
    "grid": [[[index, 1], [2, 3]] for index in range(N)],
    "tokens": [[index] * (2 if index < 20 else index % 4) for index in range(N)],
    "boxes": [[[index / 2, 0.5]] * (1 + index % 2) for index in range(N)],
    "words": [["a"] * (index % 3) for index in range(N)],
    "nested": [{"a": index, "b": {"c": str(index)}} for index in range(N)],
}
EXPECTED = {name: np.array(COLUMNS[name]) for name in ("id", "x", "flag", "pair", "grid")}
EXPECTED |= {name: ragged(COLUMNS[name]) for name in ("text", "blob", "tokens", "boxes", "words")}
EXPECTED["nested"] = {"a": np.arange(N), "b": {"c": ragged(list(map(str, range(N))))}}


@pytest.mark.parametrize("memory", [0, 2**28])
@pytest.mark.parametrize(
    "make",
    [
        pa.table,
        lambda columns: pa.concat_tables([pa.table(columns)[:11], pa.table(columns)[11:]]),
        lambda columns: pd.DataFrame(columns, index=range(N, 0, -1)),
        pl.DataFrame,
        datasets.Dataset.from_dict,
        lambda columns: datasets.Dataset.from_dict({k: v[::-1] for k, v in columns.items()}).select(range(N)[::-1]),
    ],
)
def test_tables_of_every_library(make, memory, monkeypatch):
    monkeypatch.setattr("jaxload._formats.arrow.LARGEST_COPY", memory)
    assert_serves(jaxload.from_arrow(make(COLUMNS)), EXPECTED)


def in_pieces(table, cuts):
    return pa.concat_tables(table[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), len(table)]))


@given(st.lists(st.integers(0, N)), st.lists(st.integers(0, N - 1)), st.sampled_from([0, 1000]))
@example([5, 5], [4, 5], 2**28)
@example([1, 5, 5], [0, 4, 5], 0)
def test_pieces_change_no_value(cuts, rows, memory):
    tensors = pa.fixed_shape_tensor(pa.int64(), [2, 3], permutation=[1, 0])
    more = {
        "turned": pa.ExtensionArray.from_storage(tensors, pa.FixedSizeListArray.from_arrays(np.arange(6 * N), 6)),
        "day": [datetime.date(2020, 1, 1 + index) if index % 9 else None for index in range(N)],
        "none": pa.array([[]] * N, pa.list_(pa.int32())),
        "gaps": [index if index % 7 else None for index in range(N)],
        "kind": pa.array(["a", "b", None] * 10).dictionary_encode(),
        "chat": [[{"text": str(index)}] if index % 8 else None for index in range(N)],
        "viewed": pa.array(COLUMNS["text"], pa.string_view()),
    }
    whole = jaxload.from_arrow(table := pa.table(COLUMNS | more), fill=(fill := {"gaps": -1, "chat": []}))
    with mock.patch("jaxload._formats.arrow.LARGEST_COPY", memory):
        source = jaxload.from_arrow(in_pieces(table, cuts), fill=fill)
    assert source.spec == whole.spec
    for some in rows, rows * 20:
        assert lists(source[some]) == lists(whole[some])


@pytest.mark.parametrize(
    ("rows", "copied"),
    [(range(N)[::-1], False), ([25, 4, 4, 0], False), (range(19, 3, -1), True), ([25, 0], True)],
    ids=["all", "alike", "lists of one length", "no null"],
)
def test_chosen_rows_of_a_large_hugging_face_dataset(tmp_path, monkeypatch, rows, copied):
    datasets.Dataset(in_pieces(pa.table(COLUMNS), [5, 22])).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).select(list(rows))
    small, files = jaxload.from_arrow(dataset), set(tmp_path.iterdir())
    monkeypatch.setattr("jaxload._formats.arrow.LARGEST_COPY", 0)
    large = jaxload.from_arrow(dataset)
    assert large.spec == small.spec and lists(large[:]) == lists(small[:])
    assert (set(tmp_path.iterdir()) != files) == copied and large.origin(1) == "row 1"
    assert lists(jaxload.pack(large["tokens"], 4)[:]) == lists(jaxload.pack(small["tokens"], 4)[:])


@pytest.mark.parametrize("value", [7, "seven", [7, 7]])
def test_a_cache_sees_a_change_in_any_piece(tmp_path, monkeypatch, value):
    monkeypatch.setattr("jaxload._formats.arrow.LARGEST_COPY", 0)

    def cached(values):
        return jaxload.cache(jaxload.from_arrow(in_pieces(pa.table({"x": values}), [900, 2100])), tmp_path)[:]

    values = [value * 2] + [value] * 2499
    assert lists(cached(values)) == {"x": values}
    for changed in [value * 2, value], [value, value * 2]:  # end to end, these two are alike
        values[1777:1779] = changed
        assert lists(cached(values)) == {"x": values}


@pytest.mark.parametrize(("text", "memory"), [(pa.string(), 0), (pa.string(), 2**28), (pa.string_view(), 2**28)])
def test_chosen_rows_and_columns_of_hugging_face(text, memory, monkeypatch):
    monkeypatch.setattr("jaxload._formats.arrow.LARGEST_COPY", memory)
    table = pa.table({"x": [5, None, 7, 8], "text": pa.array(list("abcd"), text), "spare": [0, 0, 0, 0]})
    dataset = datasets.Dataset(table).select([3, 0, 2, 0]).with_format("numpy", columns=["x", "text"])
    assert lists(jaxload.from_arrow(dataset)[:]) == {"x": [8, 5, 7, 5], "text": list("daca")}
    assert len(jaxload.from_arrow(dataset.filter(lambda _: False))) == 0
    with pytest.raises(ValueError, match="'x' has no value at row 2"):
        jaxload.from_arrow(datasets.Dataset(table).select([3, 0, 1]))


@pytest.mark.parametrize("shuffle", [True, False, jaxload.BlockShuffle(4, 2)])
def test_parquet(tmp_path, shuffle):
    table = pa.table(COLUMNS)
    pq.write_table(table[:17], tmp_path / "0.parquet", row_group_size=4)
    pq.write_table(table[:0], tmp_path / "1.parquet")
    pq.write_table(table[17:].select(list(COLUMNS)[::-1]), tmp_path / "2.parquet", row_group_size=5)
    (tmp_path / "_SUCCESS").touch()
    assert_serves(jaxload.from_parquet(tmp_path), EXPECTED, shuffle=shuffle)
    assert_serves(jaxload.from_parquet(tmp_path, ["id"]), {"id": EXPECTED["id"]}, shuffle=shuffle)


def test_less_common_types(tmp_path):
    day = datetime.datetime(2020, 1, 2)
    table = pa.table(
        {
            "when": [day, None],
            "price": [decimal.Decimal("1.50"), None],
            "gap": [None, 1.0],
            "category": pa.array(["a", "b"]).dictionary_encode(),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3)),
        }
    )
    pq.write_table(table, tmp_path / "t.parquet")
    for source in jaxload.from_arrow(table), jaxload.from_parquet(tmp_path):
        rows = source[:]
        assert np.isnan(rows.pop("gap")).tolist() == [True, False]
        assert rows.pop("tensor").tolist() == np.arange(12).reshape(2, 2, 3).tolist()
        assert {name: leaf.tolist() for name, leaf in rows.items()} == table.select(list(rows)).to_pydict()
    categories = pl.DataFrame({"c": ["x", "y", "x"]}, schema={"c": pl.Categorical})
    assert jaxload.from_arrow(categories)[:]["c"].tolist() == ["x", "y", "x"]


def test_a_pandas_index_is_no_column(tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}, index=[7, 3, 5]).to_parquet(tmp_path / "t.parquet")
    assert lists(jaxload.from_parquet(tmp_path)[:]) == {"a": [1, 2, 3]}


def test_one_late_row_makes_a_column_ragged(tmp_path):
    pq.write_table(pa.table({"x": [[1, 2]] * 30_000 + [[3]]}), tmp_path / "t.parquet", row_group_size=5000)
    source = jaxload.from_parquet(tmp_path)
    assert source[:2]["x"].dtype == object and source[-1]["x"].tolist() == [3]


@pytest.mark.parametrize(
    "values", [[1, 2, None], [True, True, None], [[1], [2], [None]], [[1.0], [2.0], None], [{"a": 1}] * 2 + [None]]
)
@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_is_never_a_silent_float(tmp_path, values, statistics):
    table = pa.table({"label": values})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2, write_statistics=statistics)
    with pytest.raises(ValueError, match="Column 'label.*row 2"):
        jaxload.from_arrow(table)
    with pytest.raises(ValueError, match=r"Column 'label.*t\.parquet, row 2"):
        source = jaxload.from_parquet(tmp_path)
        assert not statistics, "the footer shows the null, so the call should have"
        source[:]


def test_bad_tables(tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'z'.*\['a'\]"):
        jaxload.from_parquet(tmp_path, ["z"])
    for other in {"a": ["x"]}, {"b": [1]}:
        pq.write_table(pa.table(other), tmp_path / "b.parquet")
        with pytest.raises(ValueError, match=r"b\.parquet does not fit.*a\.parquet"):
            jaxload.from_parquet(tmp_path)
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"b\.parquet"):
        jaxload.from_parquet(tmp_path)
    with pytest.raises(TypeError, match="split"):
        jaxload.from_arrow(datasets.DatasetDict())


def test_a_narrow_column_in_one_file_is_widened(tmp_path):
    pq.write_table(pa.table({"a": np.int8([1])}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"a": np.int32([999])}), tmp_path / "b.parquet")
    assert flat(jaxload.epoch_iter(None, jaxload.from_parquet(tmp_path), 1, shuffle=False))["a"].tolist() == [1, 999]


def test_a_permuted_tensor():
    tensors = np.arange(24).reshape(1, 2, 3, 4).transpose(0, 1, 3, 2)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    np.testing.assert_array_equal(jaxload.from_arrow(pa.table({"x": column}))[:]["x"], tensors)


def test_a_hugging_face_format_is_followed_or_refused():
    dataset = datasets.Dataset.from_dict({"x": [1], "y": [2]})
    assert jaxload.from_arrow(dataset.with_format("numpy", columns=["y"]))[0] == {"y": 2}
    with pytest.raises(ValueError, match="from_rows"):
        jaxload.from_arrow(dataset.with_transform(lambda batch: batch))


def test_a_named_index_is_a_column_and_so_are_bins(tmp_path):
    frame = pd.DataFrame({"bin": pd.cut([1, 5], [0, 2, 9])}, index=pd.Index([7, 3], name="id"))
    assert lists(jaxload.from_arrow(frame)[:]) == {"id": [7, 3], "bin": {"left": [0, 2], "right": [2, 9]}}
    frame[[]].to_parquet(tmp_path / "t.parquet")
    assert lists(jaxload.from_parquet(tmp_path)[:]) == {"id": [7, 3]}


@pytest.mark.parametrize("odd", ["", None, "naïve 🙂", "a\0b", "\0"])
def test_many_short_texts(odd):
    words = ["red", odd, "", "blue", odd] * 60
    rows = np.random.default_rng(0).permutation(len(words))
    assert jaxload.from_arrow(pa.table({"a": words}))["a"][rows].tolist() == [words[row] for row in rows]


@pytest.mark.parametrize("mixed", [False, True], ids=["one table", "a mix"])
def test_threads_that_need_the_same_chunks_decode_different_ones(key, tmp_path, monkeypatch, mixed):
    alone, met, turns, read = threading.Lock(), threading.Event(), itertools.count(), pq.ParquetFile.read_row_group

    def waiting(*arguments, **options):
        next(turns)
        if alone.acquire(blocking=False):
            met.wait(5)
            alone.release()
        else:
            met.set()
        return read(*arguments, **options)

    paths = [tmp_path / f"{number}.parquet" for number in range(8)]
    for path in paths:
        pq.write_table(pa.table({"x": range(500)}), path)
    data = jaxload.mix(list(map(jaxload.from_parquet, paths)), [1] * 8) if mixed else jaxload.from_parquet(paths)
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", waiting)
    list(jaxload.step_iter(key, data, 256, num_steps=6, threads=2, prefetch=2))
    assert next(turns) == 8 and met.is_set()


def test_a_thread_that_would_wait_decodes_a_later_chunk_and_hides_its_error(tmp_path, monkeypatch):
    begun, overtaken, read = threading.Event(), threading.Event(), pq.ParquetFile.read_row_group

    def held_up(file, group, *arguments, **options):
        if group:
            overtaken.set()
            raise OSError("damaged")
        begun.set()
        assert overtaken.wait(30)
        return read(file, group, *arguments, **options)

    pq.write_table(pa.table({"x": range(20)}), tmp_path / "a.parquet", row_group_size=10)
    first_group = jaxload.subset(jaxload.from_parquet(tmp_path / "a.parquet")["x"], range(10))
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", held_up)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(first_group.take, np.arange(10))
        assert begun.wait(30)
        batches = jaxload.epoch_iter(None, first_group, 10, shuffle=False, threads=2)
        assert flat(batches).tolist() == other.result().tolist() == list(range(10))


def test_a_named_index_is_a_column_even_where_pandas_keeps_only_its_range(tmp_path):
    indexes = pd.RangeIndex(10, 0, -2, name="id"), pd.Index([1, 2, 4], name="id")
    frames = [pd.DataFrame({"v": np.arange(len(index)) / 2}, index) for index in indexes]
    for number, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{number}.parquet", row_group_size=2)
    wanted = {name: column.to_numpy() for name, column in pd.concat(frames).reset_index().items()}
    assert_serves(source := jaxload.from_parquet(tmp_path), wanted)
    assert_serves(source["id"], wanted["id"])
    assert_serves(jaxload.from_parquet(tmp_path, ["v"]), {"v": wanted["v"]})
    pq.write_table(pa.Table.from_pandas(frames[0])[:3], tmp_path / "cut.pq")
    assert list(jaxload.from_parquet(tmp_path / "cut.pq").spec) == ["v"]


def test_tensors_of_several_files_keep_their_shape_or_are_refused(tmp_path):
    def read(*arrays):
        for number, array in enumerate(arrays):
            column = pa.FixedShapeTensorArray.from_numpy_ndarray(array)
            pq.write_table(pa.table({"x": column}), tmp_path / f"{number}.parquet")
        return jaxload.from_parquet(tmp_path)["x"]

    plain = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    turned = np.ascontiguousarray(plain.transpose(0, 2, 1)).transpose(0, 2, 1)
    for first in plain, turned:
        assert_serves(read(first, first.astype(float)), np.concatenate([first, first], dtype=float))
    for other in turned, plain.reshape(2, 3, 2):
        with pytest.raises(ValueError, match="does not fit"):
            read(plain, other)
