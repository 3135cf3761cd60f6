"""No value changes in silence, whatever the file holds and however it is split."""

import datetime
import itertools
import json

import datasets
import deltalake
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
import zarr
from helpers import assert_serves, flat, lists, order, ragged
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxload


def plain(value):
    """As Python values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def same(found, written):
    """An integer may come as a float only if a device would keep it, and a null among floats as NaN."""
    if isinstance(written, dict):
        return (
            isinstance(found, dict)
            and found.keys() == written.keys()
            and all(same(found[k], written[k]) for k in found)
        )
    if isinstance(written, list):
        return isinstance(found, list) and len(found) == len(written) and all(map(same, found, written))
    if type(found) is float and type(written) is int:
        return float(np.float32(found)) == written
    return (written is None and found != found) or repr(found) == repr(written)


def in_shards(rows, cuts):
    bounds = [0, *sorted(cut % (len(rows) + 1) for cut in cuts), len(rows)]
    return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]


integers = st.integers(-3, 3) | st.sampled_from([123456789, 2**53 + 1, 2**60, 2**63, -(2**63)])
floats = st.floats(-3, 3) | st.sampled_from([5.0, 1e300, float("nan"), float("inf")])
texts = st.sampled_from(["", "é", "2020-01-01", "\ud83d", "a\nb"])
scalars = [integers, floats, st.booleans(), texts, st.none()]
kinds = st.recursive(
    st.sampled_from(scalars),
    lambda inner: (
        st.builds(st.one_of, inner, inner)
        | st.builds(
            lambda each, low, more: st.lists(each, min_size=low, max_size=low + more), inner, *[st.integers(0, 2)] * 2
        )
        | st.builds(lambda p, q: st.fixed_dictionaries({"p": p, "q": q}), inner, inner)
        | st.builds(lambda p, q: st.fixed_dictionaries({"p": p}, optional={"q": q}), inner, inner)
    ),
    max_leaves=3,
)


def outcome(read):
    try:
        source = read()
        return source.spec, [plain(row) for row in source]
    except ValueError as error:
        assert "has no value at" in str(error)
        return None


@settings(max_examples=300)
@given(kinds.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=6)), st.lists(st.integers(0, 6), max_size=2))
def test_json_lines_give_what_json_loads_does(tmp_path_factory, monkeypatch, values, cuts):
    monkeypatch.setattr("jaxload._storage.files._CLOCK_TICK", 0)
    folder, lines = tmp_path_factory.mktemp("json"), [json.dumps({"v": value, "i": 1}) + "\n" for value in values]
    (folder / "whole.json").write_text("".join(lines))
    for index, shard in enumerate(in_shards(lines, cuts)):
        (folder / f"{index}.jsonl").write_text("".join(shard))
    whole = outcome(lambda: jaxload.from_jsonl(folder / "whole.json", index="/proc/none"))
    assert whole is not None or "null" in "".join(lines)
    assert whole is None or same(whole[1], list(map(json.loads, lines)))
    monkeypatch.setattr("jaxload._formats.jsonl._SAMPLE_BYTES", 0)  # so that Arrow's parser has its turn
    for files, columns in (folder / "whole.json", None), (folder / "*.jsonl", None), (folder / "*.jsonl", ["i", "v"]):
        assert repr(outcome(lambda: jaxload.from_jsonl(files, columns, index="/proc/none"))) == repr(whole)  # noqa: B023
    monkeypatch.undo()


def jsonl(folder, *lines, **options):
    (folder / "a.jsonl").write_text("\n".join(lines))
    return jaxload.from_jsonl(folder, **options)


@pytest.mark.parametrize(
    "values",
    [
        [[{"args": {"steps": 3}}], [{"args": {"text": "hi"}}]],
        [123456789, 5.0],
        [0.5, True],
        [[[0, 4, "CITY"]], []],
        ["text", [{"type": "image"}]],
        ["text", float("nan")],
        ["half \ud83d", "whole \U0001f600"],
        [[None, None], [None]],
    ],
    ids=repr,
)
def test_json_that_no_array_holds(tmp_path, values):
    source = jsonl(tmp_path, *[json.dumps({"v": value}) for value in values * 2000])
    for data in source, jaxload.cache(source, tmp_path / ".cache"):
        assert repr(data[-2:]["v"].tolist()) == repr(values)


def test_a_key_for_each_row_takes_linear_memory(tmp_path):
    before = pa.default_memory_pool().max_memory()
    source = jsonl(
        tmp_path,
        *(json.dumps({"x": i, "meta": {f"k{i}": i}, f"own{i}": 1}) for i in range(8000)),
        columns=["x", "meta"],
    )
    assert source[7999] == {"x": 7999, "meta": {"k7999": 7999}}
    assert pa.default_memory_pool().max_memory() < before + 2**24
    with pytest.raises(ValueError, match="8002 keys.*columns="):
        jaxload.from_jsonl(tmp_path)


def test_null_as_a_first_line(tmp_path):
    with pytest.raises(ValueError, match="line 1, is not a JSON object"):
        jsonl(tmp_path, "null", *['{"a": 1}'] * 9000)


def test_fill_in_every_table_reader(tmp_path):
    columns = {
        "label": [1, None, 3],
        "flag": [None, True, False],
        "x": [0.5, None, 1.0],
        "name": ["a", None, "c"],
        "pair": [[1, 2], None, [3, 4]],
        "holes": [[1, 2], None, [3, None]],
        "tokens": [[1], None, [2, 3]],
        "in": [{"id": 1}, {"id": None}, {"id": 3}],
        "none": [None] * 3,
    }
    fill = {
        "label": -1,
        "flag": False,
        "x": 0,
        "name": "",
        "pair": [0, 0],
        "holes": 9,
        "tokens": [7],
        "in.id": 0,
        "none": 5,
    }
    expected = {"label": [1, -1, 3], "flag": [False, True, False], "x": [0.5, 0, 1], "name": ["a", "", "c"]}
    expected |= {
        "pair": [[1, 2], [0, 0], [3, 4]],
        "holes": [[1, 2], [], [3, 9]],
        "tokens": [[1], [7], [2, 3]],
        "in": {"id": [1, 0, 3]},
        "none": [5] * 3,
    }
    pq.write_table(table := pa.table(columns), tmp_path / "a.parquet")
    jsonl(tmp_path, *map(json.dumps, table.to_pylist()), fill=fill)
    for read, what in (jaxload.from_arrow, table), (jaxload.from_parquet, tmp_path), (jaxload.from_jsonl, tmp_path):
        assert lists((source := read(what, fill=fill))[:]) == expected and source.spec["pair"].shape == (2,)
        for wrong, message in ({"label": 0.5}, "fill gives 0.5"), ({"lable": 0}, "fill has 'lable'"):
            with pytest.raises(ValueError, match=message):
                read(what, fill=fill | wrong)
        with pytest.raises(ValueError, match="Pass fill={'label'"):
            read(what)


TYPES = [
    (st.integers(-100, 100), [pa.int8(), pa.int64(), pa.float64()]),
    (st.sampled_from([1, 123456789]), [pa.int32(), pa.int64()]),
    (st.sampled_from([0.5, -2.0, None]), [pa.float32(), pa.float64()]),
    (st.booleans(), [pa.bool_()]),
    (st.sampled_from(["", "é", None]), [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())]),
    (st.sampled_from([b"", b"\0", None]), [pa.binary(), pa.large_binary()]),
]
columns = st.recursive(
    st.sampled_from(TYPES),
    lambda inner: (
        st.builds(
            lambda each, low, more: (
                st.lists(each[0], min_size=low, max_size=low + more),
                list(map(pa.list_, each[1])),
            ),
            *[inner, st.integers(0, 2), st.integers(0, 1)],
        )
        | st.builds(
            lambda p, q: (
                st.fixed_dictionaries({"p": p[0], "q": q[0]}),
                [pa.struct({"p": p[1][0], "q": q[1][-1]}), pa.struct({"q": q[1][0], "p": p[1][-1]})],
            ),
            *[inner] * 2,
        )
    ),
    max_leaves=3,
)


@settings(max_examples=200)
@given(columns, st.lists(st.integers(0, 6), max_size=2), st.integers(1, 4), st.data())
def test_parquet_gives_what_pyarrow_does(tmp_path_factory, monkeypatch, column, cuts, group, data):
    monkeypatch.setattr("jaxload._storage.files._CLOCK_TICK", 0)
    folder, values = tmp_path_factory.mktemp("parquet"), data.draw(st.lists(column[0], min_size=1, max_size=6))
    for index, shard in enumerate(in_shards(values, cuts)):
        kind = data.draw(st.sampled_from(column[1])) if shard else pa.null()
        pq.write_table(pa.table({"v": pa.array(shard, kind)}), folder / f"{index}.parquet", row_group_size=group)
    tables = [pq.read_table(path) for path in sorted(folder.iterdir())]
    spec, rows = outcome(lambda: jaxload.from_parquet(folder, index="/proc/none"))
    assert same(rows, [row for table in tables for row in table.to_pylist()])
    in_one = jaxload.from_arrow(pa.table({"v": pa.array(values, column[1][0])})).spec
    assert jax.tree.map(lambda leaf: leaf.shape, spec) == jax.tree.map(lambda leaf: leaf.shape, in_one)


def parquet(folder, *tables, **options):
    for index, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{index}.parquet", **options)
    return jaxload.from_parquet(folder)


@pytest.mark.parametrize("other", [pd.DataFrame({"id": []}), {"id": [5.0]}])
def test_ids_are_not_rounded_beside_a_shard_of_floats(tmp_path, other):
    (batch,) = jaxload.epoch_iter(None, parquet(tmp_path, other, {"id": [123456789]}), 2, shuffle=False)
    assert batch["id"].dtype == np.int32 and batch["id"].tolist()[-1] == 123456789


def test_ids_beside_a_null_or_a_fraction(tmp_path):
    with pytest.raises(ValueError, match=r"'id' has no value at .*0\.parquet, row 1"):
        parquet(tmp_path, pd.DataFrame({"id": [5, None]}), {"id": [123456789]})
    assert jaxload.from_parquet(tmp_path, fill={"id": -1})[:]["id"].tolist() == [5, -1, 123456789]
    with pytest.raises(ValueError, match=r"'id' is double in .*0\.parquet.*columns="):
        parquet(tmp_path, {"id": [0.5]})
    for library in pd, pl:
        with pytest.raises(TypeError, match="'id' would be rounded.*from_arrow"):
            jaxload.subset(library.DataFrame({"id": [123456789], "x": [0.5]}), [0])


def test_pandas_objects_come_back_as_they_are():
    columns = {"calls": [{"a": 1}, {"b": "x"}], "mixed": ["a", 1], "big": np.array([123456789, 0.5], object)}
    assert repr(plain(jaxload.from_arrow(pd.DataFrame(columns))[:])) == repr(plain(dict(sorted(columns.items()))))


def test_text_of_every_kind_is_one_column(tmp_path):
    texts = [pa.array(["a"]).dictionary_encode(), pa.array([], pa.null()), pa.array(["b"]), pa.array([None])]
    texts += [pa.array(["c"], pa.string_view())] * (int(pa.__version__.partition(".")[0]) >= 21)
    assert (
        parquet(tmp_path, *({"t": text} for text in texts))[:]["t"].tolist() == ["a", "b", None, "c"][: len(texts) - 1]
    )


@pytest.mark.parametrize("late", [[[1], [1, 2, 3]], [[], [1, 2, 3]]])
def test_lists_that_differ_only_late_and_not_on_average(tmp_path, late):
    source = parquet(tmp_path, {"x": [[1, 2]] * 20_000 + late}, row_group_size=5000)
    assert source.spec["x"].ragged and lists(source[-2:]) == {"x": late}


def test_dates_beyond_nanoseconds(tmp_path):
    far, near = datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 1, microsecond=5)
    source = parquet(tmp_path, {"t": [near]}, {"t": [far]}, use_deprecated_int96_timestamps=True)
    assert source[:]["t"].tolist() == [near, far]
    with pytest.raises(ValueError, match="'t'.*does not fit"):
        parquet(tmp_path, {"t": np.array([near], "M8[ns]")}, {"t": [far]})[:]
    with pytest.raises(ValueError, match="part 1.*does not fit"):
        jaxload.concat([np.array([near], "M8[ns]"), np.array([far], "M8[D]")])[:]


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"x": [1, 2, 3], "label": [0, 0, 10], "zip": ["007", "a/b", None]})
    pq.write_to_dataset(table, tmp_path / "run=1", ["label", "zip"])
    for files in tmp_path / "run=1", tmp_path / "run=1/*/*/*.parquet":
        assert lists(jaxload.from_parquet(files)[:]) == table.to_pydict()
    assert jaxload.from_parquet(tmp_path / "run=1", "label")[:]["label"].tolist() == [0, 0, 10]


def test_a_delta_table_is_read_only_while_its_files_are_all_live(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [1, 2], "part": ["a", "a"]}), partition_by="part")
    assert lists(jaxload.from_parquet(tmp_path)[:]) == {"x": [1, 2], "part": ["a", "a"]}
    deltalake.DeltaTable(tmp_path).delete("x = 1")
    for files in tmp_path, tmp_path / "*/*.parquet", tmp_path / "part=a":
        with pytest.raises(ValueError, match="Delta.*DeltaTable"):
            jaxload.from_parquet(files)
    assert jaxload.from_parquet(deltalake.DeltaTable(tmp_path).file_uris())[:]["x"].tolist() == [2]


@pytest.mark.parametrize("depth", [3000, 300_000])
def test_json_that_is_nested_too_deep(tmp_path, depth):
    (tmp_path / "deep.jsonl").write_text('{"a": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match=r"deep\.jsonl, (from )?line 1"):
        jaxload.from_jsonl(tmp_path / "deep.jsonl")


def test_changing_a_batch_changes_no_table(tmp_path):
    rows = [{"chat": [{"text": "a" * size}], "tags": [1] * size} for size in (1, 2)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    in_memory = {
        "chat": np.fromiter(([dict(row["chat"][0])] for row in rows), object),
        "tags": np.fromiter((np.array(row["tags"]) for row in rows), object),
    }
    tables = jaxload.from_jsonl(tmp_path), jaxload.from_arrow(pa.Table.from_pylist(rows))
    for source in *tables, jaxload.concat([in_memory, *tables]):
        for ids in [0, 0], [0, 0]:
            batch = source[ids]
            assert batch["chat"][0] == rows[0]["chat"] and batch["tags"][0].tolist() == [1]
            batch["chat"][0][0]["text"], batch["tags"][0][0] = "changed", 5
            assert batch["chat"][1] == rows[0]["chat"] and batch["tags"][1].tolist() == [1]


def test_a_hugging_face_dataset_of_images(key):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 32, 3), np.uint8)
    dataset = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, pixels)), "label": range(32)})
    (batch,) = jaxload.epoch_iter(key, dataset, 32, epoch=0)
    np.testing.assert_array_equal(np.stack(batch["img"]), pixels[np.asarray(batch["label"])])


def test_groups_give_their_variables(tmp_path):
    arrays = {"a": np.arange(20.0).reshape(10, 2), "b": np.arange(10)}
    group = zarr.open_group(tmp_path)
    for name, array in arrays.items():
        group[name] = array
    for data in group, xarray.Dataset({"a": (("t", "c"), arrays["a"]), "b": ("t", arrays["b"])}):
        assert_serves(data, arrays)
    with pytest.raises(TypeError, match="different axes"):
        jaxload.subset(xarray.Dataset({"a": ("t", [1]), "b": ("lat", [1])}), [0])


def test_netcdf_variables_and_their_masked_cells(key, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2000)
        for name, dtype in {"x": "f4", "y": "f4", "n": "i4"}.items():
            file.createVariable(name, dtype, "t", zlib=True, chunksizes=[50])[:1999] = np.arange(1999)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = np.append(np.arange(1999), np.nan)[order(key, 2000)]
        np.testing.assert_array_equal(
            flat(jaxload.epoch_iter(key, (file["x"], file["y"]), 100, epoch=0)), [expected] * 2
        )
        with pytest.raises(ValueError, match="masked"):
            list(jaxload.epoch_iter(key, file["n"], 100, epoch=0))


def test_npy_files_that_say_too_little_or_hold_too_much(tmp_path):
    np.save(tmp_path / "half.npy", np.ones(3, jnp.bfloat16))
    with open(tmp_path / "two.npy", "wb") as file:
        np.save(file, [1]), np.save(file, [2])
    for read in jaxload.from_npy, jaxload.from_npy_files:
        for name, message in ("half", "bfloat16"), ("two", "after its array"):
            with pytest.raises(ValueError, match=message):
                read(tmp_path / f"{name}.npy")
    np.save(tmp_path / "one.npy", [1]), np.save(tmp_path / "none.npy", np.array([]))
    with pytest.raises(ValueError, match="after its array"):
        jaxload.from_npy_files([tmp_path / "one.npy", tmp_path / "two.npy"])[:]
    assert_serves(jaxload.from_npy([tmp_path / "none.npy", tmp_path / "one.npy"]), np.array([1]))


def test_row_0_fixes_the_dtype_whatever_is_read_first():
    for options in {}, {"resume": 1}, {"shard": (1, 2)}:
        batches = jaxload.epoch_iter(None, jaxload.from_rows([0.5, 1, 2, 3]), 2, shuffle=False, **options)
        assert {batch.dtype for batch in batches} == {np.dtype(np.float32)}
    for rows, odd in ([1, 1, 0.5], 2), ([0.5, 123456789], 1), ([0.5, True], 1):
        for ids in [odd], [0, odd], [odd, 0]:
            with pytest.raises(ValueError, match=f"row {odd}.*first row"):
                jaxload.from_rows(rows)[ids]
    assert jaxload.from_rows(["x", 1, None])[:].tolist() == ["x", 1, None]


def test_a_host_transform_that_begins_to_reuse_its_buffer():
    buffer = np.zeros(1)

    def transform(_, x):
        result = buffer if x >= 2 else np.zeros(1)
        result[:] = x
        return result

    assert flat(jaxload.epoch_iter(None, range(5), 5, shuffle=False, host_transform=transform))[:, 0].tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_parts_are_promoted_as_arrays_are(key):
    computed = jaxload.map_batches(range(3), lambda x: x + 2**31)
    assert jaxload.mix([np.int32([1, 2]), computed], [1, 1]).spec.dtype == np.int64
    assert jaxload.concat([np.int32([1, 2]), computed])[[4, 0]].tolist() == [2**31 + 2, 1]
    assert jaxload.concat([computed, computed])[[]].shape == (0,)
    both = jaxload.concat([np.int16([[1, 2]]), ragged([[3], [4, 5, 6]], np.int32)])
    assert_serves(both, ragged([[1, 2], [3], [4, 5, 6]], np.int32))
    assert both[0].dtype == np.int32


def test_a_list_of_arrays_is_a_ragged_leaf(tmp_path):
    expected = ragged([np.arange(2), np.arange(2), np.arange(3)])
    assert_serves(jaxload.map_batches(np.array([2, 2, 3]), lambda sizes: list(map(np.arange, sizes))), expected, 2)
    for name, row in zip("abc", expected):
        np.save(tmp_path / name, row)
    assert_serves(jaxload.from_files(tmp_path, np.load, ragged=True), expected)
