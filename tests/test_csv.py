import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from helpers import assert_serves, lists, ragged
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxload

FRAME = pd.DataFrame(
    {
        "id": [1, -2, 2**30],
        "x": [0.5, np.nan, 1e-3],
        "flag": [True, False, True],
        "zip": ["12345", "00123", "7"],
        "country": ["NA", "", 'say "a,b;c"\nand more'],
    }
)
EXPECTED = {name: ragged(column) if name in ("zip", "country") else column.to_numpy() for name, column in FRAME.items()}


@pytest.fixture(params=[8, 2**22], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr("jaxload._formats.text.BLOCK_BYTES", request.param)


def read(folder, text, /, *arguments, **options):
    (folder / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return jaxload.from_csv(folder, *arguments, index=folder / ".index", **options)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"index": True}, b"\n"),
        ({"encoding": "utf-8-sig"}, b"\r\n"),
        ({"sep": "\t", "quoting": csv.QUOTE_ALL}, b"\n"),
        ({"sep": ";"}, b"\n\n  \n;;;;\n"),
        ({"sep": "|"}, b"|\n"),
    ],
    ids=["index", "mark and CRLF", "tabs", "blank rows", "a last delimiter"],
)
def test_files_as_pandas_saves_them(tmp_path, options, ending):
    FRAME.to_csv(path := tmp_path / "a.csv", lineterminator="\r\n", **{"index": False, **options})
    path.write_bytes(path.read_bytes().replace(b"\r\n", ending))
    np.testing.assert_equal(jaxload.from_csv(tmp_path)[:], EXPECTED)


def test_several_files_and_columns(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(FRAME[:1].to_csv(index=False).encode()))
    FRAME[:0].to_csv(tmp_path / "b.csv", index=False)
    FRAME[1:][FRAME.columns[::-1]].to_csv(tmp_path / "c.tsv", sep="\t", index=False)
    source = jaxload.from_csv(tmp_path, ["zip", "id", "country"])
    assert_serves(source, {name: EXPECTED[name] for name in ("zip", "id", "country")})
    assert source.origin(2) == f"{tmp_path}/c.tsv, line 3"


@given(
    st.lists(st.tuples(st.text('a",;\n é', max_size=6).map("x{}".format), st.integers(-9, 9)), min_size=1, max_size=9)
)
def test_any_text_comes_back(tmp_path_factory, rows):
    csv.writer(text := io.StringIO()).writerows([("name", "n"), *rows])
    source = read(tmp_path_factory.mktemp("csv"), text.getvalue())
    assert [(row["name"], row["n"]) for row in source] == rows
    assert source.origin(-1).endswith(f"line {1 + len(rows) + sum(name.count(chr(10)) for name, _ in rows[:-1])}")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "0"], [1, 2, 0]),
        (["1", "0.5", "1e3"], [1.0, 0.5, 1000.0]),
        (["123456789", "0.5"], [123456789, 0.5]),
        (["1", "0x1F"], ["1", "0x1F"]),
        (["1", "12345678901234567890"], ["1", "12345678901234567890"]),
        (["NA", "1", "one"], ["NA", "1", "one"]),
        (["NA", "NA"], ["NA", "NA"]),
        (["TRUE", "false"], [True, False]),
        (["true", "1"], ["true", "1"]),
        (['5" disk', "2020-01-01"], ['5" disk', "2020-01-01"]),
    ],
)
def test_a_columns_type_holds_for_all_its_cells(tmp_path, cells, expected):
    found = read(tmp_path, "".join(f"{cell},b\n" for cell in ["a", *cells]))["a"][:].tolist()
    assert repr(found) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        ("Sales 2024\n\na,b\n1,2\n3,4\n", "line 1.*title.*skip_lines=2", {"skip_lines": 2}),
        ("Sales,\na,b\n1,2\n3,4\n", "line 1.*title.*skip_lines=1", {"skip_lines": 1}),
        ("sep=;\na;b\n1;2\n3;4\n", "line 1.*title.*skip_lines=1", {"skip_lines": 1}),
        ("a;b\n1,0;2\n3,0;4\n", "'1,0' at .*line 2.*decimal", {"decimal": ","}),
        ("a,b\n1,2\n(3),4\n", "'.3.' at .*line 3.*some format", None),
        ("a,b\n1,2\n3-,4\n", "'3-' at .*line 3.*some format", None),
        ("a,b\n1,2\nNA,4\n", "'a' has no value at .*line 3.*fill=", {"fill": {"a": 3}}),
        ("a,b\n1,2\n3,4,5\n", "line 3, has 3 fields", None),
        ("a,b\n1,2\n3\n", "line 3, has 1 fields", None),
        ('a,b\n1,2\n3,"4\n5,6\n', "line 3, opens a quote", None),
        ("a,b\n1,2\na,b\n3,4\n", "line 3, repeats the header", None),
        ("1,2\n3,4\n", "numbers where the columns' names belong", None),
        ("a,a\n1,2\n", "names a column twice", None),
        ("a,b\n1,é\n".encode("latin-1"), "line 2, is not UTF-8", None),
        ("", "no header", None),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message, remedy):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
    assert not remedy or lists(read(tmp_path, text, **remedy)[:]) == {"a": [1, 3], "b": [2, 4]}


def test_columns_can_be_kept_as_text(tmp_path):
    assert lists(read(tmp_path, "a,b\n$1,2\n", text=["a", "b"])[:]) == {"a": ["$1"], "b": ["2"]}


def read_text(tmp_path, text, **options):
    (tmp_path / "x.csv").write_text(text)
    first, again = (jaxload.from_csv(tmp_path / "x.csv", **options)[:] for _ in range(2))  # the second has an index
    assert repr(first) == repr(again)
    return {name: column.tolist() for name, column in first.items()}


def test_quotes_that_are_only_characters(tmp_path):
    texts = ['"Unclosed', "middle", 'say "x" y', '"Hi," he said']
    text = "a\tb\n" + "".join(f"{each}\t{row}\n" for row, each in enumerate(texts))
    with pytest.raises(ValueError, match="line 2, has text after a closing quote.*quotes=False"):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, quotes=False) == {"a": texts, "b": [0, 1, 2, 3]}


def test_a_first_column_without_a_name_is_dropped_only_if_it_numbers_the_rows(tmp_path):
    assert read_text(tmp_path, ",a\n7,1\n3,2\n") == {"a": [1, 2]}
    with pytest.raises(ValueError, match="line 2, has a value in column 1, which has no name"):
        read_text(tmp_path, ",a\nTP53,1\nBRCA1,2\n")


def test_signed_labels_are_integers(tmp_path):
    assert repr(read_text(tmp_path, "y,x\n+1,+1.5\n-1,2\n")) == "{'x': [1.5, 2.0], 'y': [1, -1]}"


def test_fill_reaches_text_and_empty_columns(tmp_path):
    rows = read_text(tmp_path, "a,b,c\n1,x,\n2,,\n", fill={"b": "?", "c": 0.5})
    assert rows == {"a": [1, 2], "b": ["x", "?"], "c": [0.5, 0.5]}


def test_nan_is_a_float_that_fill_replaces(tmp_path):
    text = "a,b,c,d\n1,NaN,nan,123456789\nNaN,0.5,NA,nan\n2,1,3,0.5\n"
    assert repr(read_text(tmp_path, text)["c"]) == "[nan, nan, 3.0]"
    rows = read_text(tmp_path, text, fill=dict.fromkeys("abcd", -1))
    assert repr(list(rows.values())) == "[[1.0, -1.0, 2.0], [-1.0, 0.5, 1.0], [-1.0, -1.0, 3.0], [123456789, -1, 0.5]]"
    assert read_text(tmp_path, "a,b\ntrue,1\nNaN,2\nfalse,3\n", fill={"a": True})["a"] == [True, True, False]
    with pytest.raises(ValueError, match="'1,5'.*decimal"):
        read_text(tmp_path, "a;b\n1,5;1\nNaN;2\n")


CELLS = ["0", "7", "-3", "+1", " 2", "0.5", "1.0", "1e3", "007", "", "NA", "nan", "-inf", "Infinity", "true", "x", "$1"]
CELLS += ["123456789", "12345678901234567890", "2020-01-01"]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(CELLS), min_size=1, max_size=4).flatmap(
        lambda some: st.lists(st.tuples(*[st.sampled_from(some)] * 3), min_size=2, max_size=5)
    )
)
def test_a_column_does_not_depend_on_its_neighbours(tmp_path_factory, columns):
    def found(names):
        try:
            return {name: repr(column) for name, column in read(folder, text, names)[:].items()}
        except ValueError as error:
            return str(error)

    folder, names = tmp_path_factory.mktemp("csv"), list("abcde"[: len(columns)])
    text = "".join(",".join([*row, "z"]) + "\n" for row in [names, *zip(*columns)])
    together, alone = found(names), [found([name]) for name in names]
    if errors := [each for each in alone if type(each) is str]:
        assert together in errors
    else:
        assert together == {name: each[name] for name, each in zip(names, alone)}


def test_each_row_knows_its_line(tmp_path):
    source = read(tmp_path, 'a,b\n1,x\n\n2,"y\n\nz"\n , \n"",""\n3,","\r\n4,5" disk\n5,')
    assert [source.origin(row).rpartition(" ")[2] for row in range(len(source))] == ["2", "4", "9", "10", "11"]


def test_a_stray_carriage_return_ends_a_row_within_its_line(tmp_path):
    source = read(tmp_path, "a,b\n1,2.5\r3,\n")
    assert source["a"][:].tolist() == [1, 3] and source.origin(1).endswith("line 2")


def test_the_first_of_two_faults_is_the_one_told(tmp_path):
    with pytest.raises(ValueError, match="line 2, has 3 fields"):
        read(tmp_path, 'a,b\n1,2,3\n4,5\n6,"never closed\n')


CELLS = ["", "NA", "1", "+1", "1.5", "1e3", "NaN", "-nan(ind)", "inf", "true", "word", "007", "$1", "1 000", '"1,5"']
CELLS += ["16777217", "+33554432", "9" * 20]


def outcome(folder, files, **options):
    for place, cells in enumerate(files):
        (folder / f"{place}.csv").write_text("k,v\n" + "".join(f"0,{cell}\n" for cell in cells))
    try:
        values = jaxload.from_csv(folder, index=folder / ".index", **options)[:]["v"]
    except ValueError as error:
        return str(error).partition(str(folder))[0]
    return values.dtype, repr(values.tolist())


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(CELLS), min_size=2, max_size=3), st.sampled_from([{}, {"v": True}]), st.sampled_from(".,")
)
def test_a_column_is_the_same_however_its_rows_are_cut(tmp_path_factory, cells, fill, decimal):
    whole, apart = (
        outcome(tmp_path_factory.mktemp("cut"), files, fill=fill, decimal=decimal)
        for files in ([cells], [[cell] for cell in cells])
    )
    assert whole == apart


@pytest.mark.parametrize(
    ("cells", "fill", "expected"),
    [
        (["$1", "free"], {}, ["$1", "free"]),
        (["NaN", "True"], {"v": False}, [False, True]),
        (["9" * 20, "0.5"], {}, [10**20 - 1, 0.5]),
        (["+1", "16777217"], {}, [1, 16777217]),
    ],
)
def test_files_that_each_hold_one_kind_of_cell(tmp_path, cells, fill, expected):
    assert outcome(tmp_path, [[cell] for cell in cells], fill=fill)[1] == repr(expected)
