import bz2
import gzip
import importlib
import json
import lzma

import numpy as np
import pytest
from helpers import assert_serves, flat, lists, ragged
from hypothesis import given
from hypothesis import strategies as st

import jaxload
from jaxload._storage.files import CODECS

PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = importlib.import_module(CODECS[".zst"]).compress


@pytest.fixture(params=[8, 2**22])
def block_size(request, monkeypatch):
    monkeypatch.setattr("jaxload._formats.text.BLOCK_BYTES", request.param)


def streamed(files):
    return [line for batch in jaxload.stream_iter(None, files, 3, shuffle=False) for line in batch]


@given(
    st.lists(st.text("a é\t\x0b\x0c\x85\u2028\0\r", max_size=5).map(lambda line: line.rstrip("\r")), max_size=9),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.sampled_from(list(PACKERS)),
)
def test_lines_as_people_save_them(tmp_path_factory, block_size, lines, mark, ending, unfinished, suffix):
    text = mark + "".join(line + ending for line in lines)
    text = text.removesuffix(ending) if unfinished and lines and lines[-1] else text
    path = tmp_path_factory.mktemp("lines") / f"lines.txt{suffix}"
    path.write_bytes(PACKERS[suffix](text.encode()))
    assert jaxload.from_lines([path, path])[::-1].tolist() == (lines * 2)[::-1]
    assert streamed(path) == lines


@pytest.mark.parametrize("read", [jaxload.from_lines, jaxload.from_jsonl, streamed])
def test_bytes_that_are_not_utf8(tmp_path, block_size, read):
    (tmp_path / "bad.jsonl").write_bytes(b'{"a": "x"}\n{"a": "y"}\n{"a": "\xe9"}\n')
    with pytest.raises(ValueError, match=r"bad\.jsonl, line 3, is not UTF-8"):
        read(tmp_path / "bad.jsonl")


@pytest.mark.parametrize("suffix", list(PACKERS)[1:])
@pytest.mark.parametrize("read", [jaxload.from_lines, streamed])
def test_a_compressed_file_cut_short(tmp_path, suffix, read):
    (tmp_path / f"cut{suffix}").write_bytes(PACKERS[suffix](b"line\n" * 1000)[:-5])
    with pytest.raises(ValueError, match=f"cut{suffix}"):
        read(tmp_path)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxload._formats.text.LONGEST_LINE", 100)
    (tmp_path / "long.txt").write_bytes(b"a\n" + b"x" * 2**23)
    with pytest.raises(ValueError, match="line 2, is over 100 bytes"):
        jaxload.from_lines(tmp_path)


def jsonl(tmp_path, text, columns=None):
    (tmp_path / "rows.jsonl").write_bytes(text.encode())
    return jaxload.from_jsonl(tmp_path, columns)


def test_jsonl_columns_hold_for_the_whole_file(tmp_path, block_size):
    rows = [
        {"id": 0, "x": 1, "pair": [1, 2], "tokens": [], "day": "2020-01-01", "note": None, "in": {"flag": True}},
        {"in": {"flag": False}, "day": "2021-01-01", "tokens": [4], "pair": [3, 4], "x": 2, "id": 1},
        {"id": 2, "x": 2.5, "pair": [5, 6], "tokens": [5, 6], "day": "never", "note": "é", "in": {"flag": True}},
    ]
    source = jsonl(tmp_path, "\ufeff" + "\r\n\r\n  \n".join(map(json.dumps, rows)))
    expected = {name: np.array([row[name] for row in rows]) for name in ("id", "x", "pair")}
    expected |= {name: ragged([row.get(name) for row in rows], int) for name in ("tokens", "day", "note")}
    assert_serves(source, {**expected, "in": {"flag": np.array([True, False, True])}}, batch_size=1)


def test_jsonl_chat_messages(tmp_path, block_size):
    chats = [[{"role": "user", "text": "2020-01-01"}], [{"role": "user", "text": "a"}, {"role": "bot", "text": "b"}]]
    source = jsonl(tmp_path, "\n".join(json.dumps({"chat": chat}) for chat in chats))
    assert source[:]["chat"].tolist() == chats


def test_jsonl_ignores_columns_that_are_not_wanted(tmp_path, block_size):
    source = jsonl(tmp_path, '{"a": 1, "meta": 1}\n{"a": 2, "meta": "x"}\n{"a": 3}', ["a"])
    assert lists(flat(jaxload.epoch_iter(None, source, 2, shuffle=False))) == {"a": [1, 2, 3]}
    with pytest.raises(ValueError, match="no column 'b'"):
        jsonl(tmp_path, '{"a": 1}', ["b"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 3', "not a JSON object"),
        ("[3]", "not a JSON object"),
        ("null", "not a JSON object"),
        ('{"a": null}', "Column 'a'"),
        ('{"b": 0.5}', "Column 'a'"),
        ("{}", "Column 'a'"),
    ],
)
def test_a_bad_json_line_is_named_at_once(tmp_path, block_size, line, message):
    with pytest.raises(ValueError, match=message) as error:
        jsonl(tmp_path, f'{{"a": 1, "b": 1.5}}\n\n{{"a": 2}}\n{line}\n{{"a": 4}}\n')
    assert "rows.jsonl, line 4" in str(error.value)


def test_jsonl_with_the_nan_that_python_writes(tmp_path, block_size):
    values = [1, float("nan"), float("-inf"), 2.5]
    source = jsonl(tmp_path, "\n".join(json.dumps({"x": value, "day": "2020-01-01"}) for value in values))
    np.testing.assert_array_equal(source[:]["x"], values)
    assert set(source[:]["day"]) == {"2020-01-01"}


def test_a_long_integer_among_floats_is_not_rounded(tmp_path, block_size):
    assert jsonl(tmp_path, '{"x": 9007199254740993}\n{"x": 0.5}')[:]["x"].tolist() == [2**53 + 1, 0.5]
    assert jsonl(tmp_path, '{"id": 9007199254740993, "x": 0.5}')[0]["id"] == 2**53 + 1


@pytest.mark.parametrize(
    "read",
    [jaxload.from_lines, jaxload.from_jsonl, lambda path: next(jaxload.stream_iter(None, path, 1, shuffle=False))],
)
def test_lines_that_end_in_cr_alone_are_not_taken_for_one(tmp_path, read):
    (tmp_path / "x.jsonl").write_bytes(b'{"a": 1}\r{"a": 2}\r')
    with pytest.raises(ValueError, match="CR alone"):
        read(tmp_path / "x.jsonl")


@pytest.mark.parametrize("columns", [None, ["id", "url"]])
@pytest.mark.parametrize("late", [None, "x", [], [None, None], {}, {"a": None}])
def test_jsonl_with_a_key_that_is_null_until_late(tmp_path, late, columns):
    rows = [{"id": row, "url": None} if row % 3 else {"id": row} for row in range(3000)]
    rows[2500]["url"] = late
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):  # the second has the index, and parses again
        got = jaxload.from_jsonl(tmp_path, columns)[:]
        assert got["url"].tolist() == [row.get("url") for row in rows] and got["id"].tolist() == list(range(3000))
