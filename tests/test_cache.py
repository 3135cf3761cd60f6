import collections
import concurrent.futures
import contextlib
import functools
import json
import os
import shutil
from pathlib import Path

import distributed
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import Recorder, assert_serves, lists, python, ragged

import jaxload

STORED = Path(__file__).parent / "stored"


def every_kind(n):
    return {
        "dense": np.arange(n * 2, dtype=np.int32).reshape(n, 2),
        "half": np.arange(n).astype(jnp.bfloat16),
        "ragged": ragged([np.full((index % 3, index % 2 + 1), index, np.int16) for index in range(n)]),
        "other": (
            ragged([None if index % 5 == 0 else "é" * (index % 3) for index in range(n)]),
            ragged([bytes(index % 3) for index in range(n)]),
            ragged([{"words": ["a"] * (index % 2)} for index in range(n)]),
        ),
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.npy")}


def written(folder):
    """Changes if any part is written again."""
    return {path.name: path.stat().st_mtime_ns for path in folder.rglob("*.npy")}


def test_every_kind_of_leaf_in_plain_npy_files(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxload._cache.caches.PART_BYTES", 2000)
    assert_serves(jaxload.cache(every_kind(120), tmp_path / "cache"), every_kind(120))
    assert_serves(jaxload.from_cache(tmp_path / "cache"), every_kind(120))
    parts = json.loads((tmp_path / "cache/jaxload-cache.json").read_text())["parts"]
    dense = [np.load(tmp_path / f"cache/parts/{part['name']}.0.values.npy") for part in parts]
    assert len(parts) > 2 and np.concatenate(dense).tolist() == every_kind(120)["dense"].tolist()
    assert all(np.load(path, allow_pickle=False).ndim for path in tmp_path.rglob("*.npy"))
    assert len(jaxload.cache(np.zeros((0, 2)), tmp_path / "empty")) == 0


def test_token_ids_are_stored_small_and_come_back_as_they_were(tmp_path):
    tokens = jaxload.map_batches(
        range(3000), lambda ids: [[id_, 50_000 + 99_999 * (id_ > 2500)] for id_ in ids.tolist()]
    )
    assert_serves(jaxload.cache(tokens, tmp_path), tokens, 1000)
    assert sorted(np.load(path).dtype.name for path in tmp_path.rglob("*.values.npy")) == ["int32", "uint16", "uint16"]


def test_structures_and_odd_leaves(tmp_path):
    pair = collections.namedtuple("pair", "z a")
    data = {"p": pair(np.arange(3), [np.array(["a", "bc", ""])]), "gap": pd.Series(["a", None, "c"], dtype="string")}
    for _ in range(2):
        assert lists(jaxload.cache(data, tmp_path)[:]) == {
            "p": pair([0, 1, 2], [["a", "bc", ""]]),
            "gap": ["a", None, "c"],
        }
    assert lists(jaxload.from_cache(tmp_path)["p"][:]) == {"z": [0, 1, 2], "a": [["a", "bc", ""]]}


@pytest.mark.parametrize("layout", [1, 2])
def test_a_stored_cache_opens_unchanged(tmp_path, layout):
    folder = shutil.copytree(STORED / f"cache-{layout}", tmp_path / "cache")
    before = written(folder)
    for source in jaxload.cache(every_kind(6), folder), jaxload.from_cache(folder):
        assert_serves(source, every_kind(6))
    assert written(folder) == before
    assert_serves(jaxload.cache(every_kind(7), folder), every_kind(7))
    assert sorted(os.listdir(folder)) == ["jaxload-cache.json", "parts"]


@pytest.mark.parametrize("corrected", [False, True])
def test_a_cache_in_layout_1_notices_a_newer_input(tmp_path, corrected):
    folder, labels = shutil.copytree(STORED / "cache-1-labels", tmp_path / "cache"), np.arange(100) % 7
    os.utime(folder / "jaxload-cache.json", (0, 0))
    labels[1] += corrected  # not among the 16 rows of its digest
    (tmp_path / "x.jsonl").write_text("".join(f'{{"label": {label}}}\n' for label in labels))
    assert_serves(jaxload.cache(jaxload.from_jsonl(tmp_path / "x.jsonl"), folder), {"label": labels})
    assert (folder / "0.values.npy").exists() != corrected


def test_a_users_object_is_checked_by_a_few_rows(tmp_path):
    jaxload.cache(Recorder(5000), tmp_path)
    source, before = Recorder(5000), written(tmp_path)
    assert_serves(jaxload.cache(source, tmp_path), np.arange(5000), batch_size=1000)
    assert sum(map(len, source.asked)) <= 21 and written(tmp_path) == before

    class Reader:
        def __len__(self):
            return 9

        def __getitem__(self, row):
            return int((tmp_path / ".number").read_text())

    for number in 1, 2:
        (tmp_path / ".number").write_text(str(number))
        assert jaxload.cache(jaxload.from_rows(Reader()), tmp_path)[8] == number


def one_changed(n=5000):
    return np.where(np.arange(n) == 77, -1, np.arange(n))


@pytest.mark.parametrize(
    "view",
    [
        lambda values: values,
        lambda values: {"x": jnp.asarray(values)},
        lambda values: jaxload.from_rows(values.tolist()),
        lambda values: jaxload.map_batches(range(len(values)), lambda ids: values[ids]),
        lambda values: jaxload.subset(range(-1, 5000), values.astype(int) + 1),
        lambda values: jaxload.windows(values, 2),
    ],
    ids=["array", "jax", "list", "closure", "subset", "windows"],
)
def test_a_change_of_any_value_is_noticed(tmp_path, view):
    old = jaxload.cache(view(np.arange(5000)), tmp_path)
    for changed in one_changed(), np.arange(5001) - 1:
        assert lists(jaxload.cache(view(changed), tmp_path)[:]) == lists(jaxload.concat([view(changed)])[:])
    with pytest.raises(OSError):
        old[:]


def test_only_changed_files_are_built_again_and_only_their_content_counts(tmp_path, monkeypatch):
    def build(folder):
        before = written(tmp_path / "cache")
        source = jaxload.cache_files(folder, lambda file: jaxload.from_jsonl(file)["y"], tmp_path / "cache")
        return source, len(written(tmp_path / "cache").items() - before.items())

    (inputs := tmp_path / "in").mkdir()
    for name, count in ("a", 1000), ("b", 5), ("c", 7):
        (inputs / f"{name}.jsonl").write_text('{"y": 1}\n' * count)
    whole = jaxload.cache(jaxload.from_jsonl(inputs), tmp_path / "whole")
    assert build(inputs)[1] == 3 and whole.origin(1001) == f"{inputs}/b.jsonl, line 2"
    with monkeypatch.context() as patch:  # a finished cache reads no input
        patch.setattr("jaxload._storage.files.LocalFile.open", None)
        source, built = build(inputs)
    assert (built, source.origin(1001)) == (0, f"{inputs}/b.jsonl, row 1")
    copy = shutil.copytree(inputs, tmp_path / "copy", copy_function=shutil.copy)
    assert build(copy)[1] == 0
    before = (copy / "a.jsonl").stat()
    (copy / "a.jsonl").write_text('{"y": 1}\n' * 10 + '{"y": 2}\n' * 50 + '{"y": 1}\n' * 940)
    os.utime(copy / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    source, built = build(copy)
    assert (built, source[:].sum(), len(contents(tmp_path / "cache"))) == (1, 1062, 3)
    assert jaxload.cache(jaxload.from_jsonl(copy), tmp_path / "whole")["y"][:].sum() == 1062


def test_a_change_of_code_is_noticed_unless_a_version_stands_in(tmp_path):
    def first(x):
        return x

    def second(x):
        return x + (x == 77)

    def shifted(x, at):
        return x + (x == at)

    def total(fn, **options):
        return jaxload.cache(jaxload.map_batches(range(5000), fn), tmp_path, **options)[:].sum() - 4999 * 2500

    assert [total(fn) for fn in (first, second, *(functools.partial(shifted, at=at) for at in (-1, 77)))] == [
        0,
        1,
        0,
        1,
    ]
    assert [total(lambda x: x + offset) for offset in (0, 1)] == [0, 5000]  # noqa: B023
    assert [total(first, version=1), total(second, version=1), total(second, version=2)] == [0, 0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: next(folder.rglob("*.npy")).unlink(),
        lambda folder: os.truncate(next(folder.rglob("*.npy")), 140),
        lambda folder: (folder / "jaxload-cache.json").write_text("{}"),
        lambda folder: (folder / "jaxload-cache.json").write_text('{"version": 2, "parts": [{}]}'),
    ],
)
def test_a_damaged_cache_is_mended(tmp_path, damage):
    jaxload.cache(np.arange(100), tmp_path)
    damage(tmp_path)
    with pytest.raises(OSError, match="cache_files"):
        jaxload.from_cache(tmp_path)
    assert_serves(jaxload.cache(np.arange(100), tmp_path), np.arange(100))


def test_what_a_cache_refuses(tmp_path):
    (tmp_path / "own/parts").mkdir(parents=True)
    for path in tmp_path / "thesis.tex", tmp_path / "own/parts/thesis.tex":
        path.write_text("mine")
    for path in tmp_path / "thesis.tex", tmp_path / "own":
        with pytest.raises(FileExistsError, match=r"thesis\.tex"):
            jaxload.cache(range(3), path)
    with pytest.raises(ValueError, match="other values each time"):
        jaxload.cache(jaxload.map_batches(range(9), lambda x: np.random.default_rng().random(len(x))), tmp_path / "a")
    for rows in ["a", b"b"], [{1: "a"}], [(1, "a")]:
        with pytest.raises(TypeError, match="cannot be cached"):
            jaxload.cache(ragged(rows), tmp_path / "a")
    jaxload.cache(range(3), tmp_path / "a")
    (tmp_path / "a/jaxload-cache.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        jaxload.cache(range(3), tmp_path / "a")


def test_leaves_whose_type_shows_in_few_rows(tmp_path):
    def columns(ids):
        return (
            ragged([b"x" if row == 1500 else None for row in ids]),
            [[0.5] * (row == 1500) for row in ids.tolist()],
            np.array(["long" if row == 2 else "a" for row in ids]),
            [float("nan") if row == 100 else "text" for row in ids],
        )

    blobs, floats, names, texts = jaxload.cache(jaxload.map_batches(range(2000), columns), tmp_path)[[100, 2, 1500]]
    assert (blobs.tolist(), lists(floats), names.tolist()) == ([None, None, b"x"], [[], [], [0.5]], ["a", "long", "a"])
    assert repr(texts.tolist()) == "[nan, 'text', 'text']"


def test_files_whose_types_clash_are_named_with_the_column(tmp_path):
    for name, value in ("a", 1), ("b", 0.5):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"x": 1, "y": value}))
    with pytest.raises(ValueError, match=r"data\['y'\] of .*a\.jsonl has rows of int64.*b\.jsonl of float64"):
        jaxload.cache_files(tmp_path, jaxload.from_jsonl, tmp_path / "cache")


def test_files_whose_rows_differ_in_form_or_are_all_filtered_out(tmp_path):
    for name, rows in ("a", [[1, 2]]), ("b", [[0]]), ("c", [[3], [4, 5, 6]]), ("d", [[7, 8, 9]]):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"t": row}) for row in rows))

    def prepare(file):
        return jaxload.where(jaxload.from_jsonl(file)["t"], lambda rows: [row[0] > 0 for row in rows])

    assert lists(jaxload.cache_files(tmp_path, prepare, tmp_path / "cache")[:]) == [[1, 2], [3], [4, 5, 6], [7, 8, 9]]
    assert len(jaxload.cache_files(tmp_path, prepare, tmp_path / "cache")) == 4


def squares(file):
    return jaxload.map_rows(jaxload.from_lines(file), lambda line: [int(line) ** 2] * 3, ragged=True)


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(12):
        (tmp_path / f"in/{index:02}.txt").write_text("\n".join(map(str, range(index * 50, index * 50 + 50))))
    jaxload.cache_files(tmp_path / "in", squares, tmp_path / "clean", threads=0)
    return tmp_path / "in"


def test_the_result_does_not_depend_on_who_builds(inputs, tmp_path):
    def local(file):  # which the other processes need not import
        return jaxload.map_rows(jaxload.from_lines(file), lambda line: [int(line) ** 2] * 3, ragged=True)

    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client, concurrent.futures.ThreadPoolExecutor(3) as pool:
        for name, options in {
            "dask": {"executor": client.get_executor()},
            "pool": {"executor": pool},
            "own": {"workers": 2},
        }.items():
            jaxload.cache_files(inputs, local, tmp_path / name, **options)
            assert contents(tmp_path / name) == contents(tmp_path / "clean")
            data = jaxload.concat([local(path) for path in sorted(inputs.iterdir())] * 3)
            assert_serves(jaxload.cache(data, tmp_path / f"{name} rows", **options), data, 600)


BUILD = """
    import os, random, resource, signal, sys, threading, time, jaxload
    inputs, path, fault = sys.argv[1:]
    def prepare(file):
        print(file, flush=True)
        if fault == "late" and file.endswith("10.txt"):
            os.kill(os.getpid(), signal.SIGKILL)
        return jaxload.map_rows(jaxload.from_lines(file), lambda line: [int(line) ** 2] * 3, ragged=True)
    def build():
        jaxload.cache_files(inputs, prepare, path, threads=1, version=1)
    if fault == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))
    if fault != "forks":
        sys.exit(build())
    def builder(calls):
        \"\"\"It dies just before its so-manieth call of the system's that changes a file.\"\"\"
        if child := os.fork():
            return child
        def count(event, _, left=[calls]):
            left[0] -= event in ("os.rename", "os.remove", "os.mkdir")
            if not left[0] and event != "os.kill":
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        build()
        os._exit(0)
    rng, codes = random.Random(0), []
    while 0 not in codes:
        for child in [builder(rng.randint(1, 25 + len(codes))) for _ in range(3)]:
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert set(codes) == {0, -9} and codes.count(-9) > 5, codes
"""


def test_a_helper_in_a_module_and_a_file_that_the_code_opens_are_watched(tmp_path):
    (tmp_path / "x.txt").write_text("a")
    (tmp_path / "main.py").write_text(
        "import helper, jaxload, pathlib\n"
        "prepare = lambda file: range(helper.count() + int(pathlib.Path('more').read_text()))\n"
        "print(len(jaxload.cache_files('x.txt', prepare, 'cache')))\n"
    )
    for count, more in (1, 0), (20, 0), (20, 3):
        (tmp_path / "helper.py").write_text(f"def count(): return {count}"), (tmp_path / "more").write_text(str(more))
        assert python("import main", cwd=tmp_path).stdout == f"{count + more}\n"


def test_none_among_python_values(tmp_path):
    values = [[1, "a"], None, {"b": None}, 3]
    (tmp_path / "x.jsonl").write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    column = jaxload.from_jsonl(tmp_path / "x.jsonl")["x"]
    assert column[:].tolist() == jaxload.cache(column, tmp_path / "cache")[:].tolist() == values


def test_a_build_killed_while_it_tidies_is_tidied_by_the_next_call(tmp_path):
    code = """
        import os, sys, jaxload
        jaxload.cache(range(5), sys.argv[1])
        sys.addaudithook(lambda event, arguments: event == "os.remove" and arguments[0][-4:] == ".npy" and os._exit(9))
        jaxload.cache(range(7), sys.argv[1])
    """
    assert python(code, tmp_path / "cache").returncode == 9 and len(contents(tmp_path / "cache")) == 2
    assert len(jaxload.from_cache(tmp_path / "cache")) == 7
    for name in "cache", "clean":
        jaxload.cache(range(7), tmp_path / name)
    assert sorted(os.listdir(tmp_path / "cache/parts")) == sorted(os.listdir(tmp_path / "clean/parts"))


def test_opening_the_old_cache_spares_a_new_build_that_is_under_way(inputs, tmp_path):
    jaxload.cache(range(5), tmp_path / "cache")
    assert python(BUILD, inputs, tmp_path / "cache", "late").returncode
    before = written(tmp_path / "cache")
    assert len(jaxload.cache(range(5), tmp_path / "cache")) == 5 and written(tmp_path / "cache") == before


def test_builders_killed_at_random_leave_one_clean_build_and_never_half_of_one(inputs, tmp_path):
    old = lists(jaxload.cache(range(5), tmp_path / "cache")[:])
    new, seen = lists(jaxload.from_cache(tmp_path / "clean")[:]), []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        building = pool.submit(python, BUILD, inputs, tmp_path / "cache", "forks")
        while not concurrent.futures.wait([building], 0.01).done:
            source = jaxload.from_cache(tmp_path / "cache")
            with contextlib.suppress(FileNotFoundError):  # it has just been replaced
                seen.append(lists(source[:]))
    assert not building.result().returncode, building.result().stderr
    assert old in seen and all(rows in (old, new) for rows in seen)
    jaxload.cache_files(inputs, pytest.fail, tmp_path / "cache", version=1)
    assert contents(tmp_path / "cache") == contents(tmp_path / "clean")


@pytest.mark.parametrize(("fault", "left"), [("late", 2), ("full", 12)])
def test_a_failed_build_loses_only_the_part_under_way(inputs, tmp_path, fault, left):
    failed, prepared = python(BUILD, inputs, tmp_path / "cache", fault), []
    assert failed.returncode and (fault == "late" or "was not finished" in failed.stderr)
    with pytest.raises(FileNotFoundError, match="finish it"):
        jaxload.from_cache(tmp_path / "cache")
    jaxload.cache_files(inputs, lambda file: prepared.append(file) or squares(file), tmp_path / "cache", version=1)
    assert len(prepared) == left and contents(tmp_path / "cache") == contents(tmp_path / "clean")
    assert not [name for name in os.listdir(tmp_path / "cache/parts") if not name.endswith((".npy", ".json"))]


def test_a_cache_that_was_replaced_says_so(tmp_path):
    first = jaxload.cache(range(5), tmp_path)
    jaxload.cache(range(6), tmp_path)
    with pytest.raises(FileNotFoundError, match="built again"):
        first[0]


@pytest.mark.parametrize(
    "cell",
    [
        "fn = np.vectorize(lambda x: x * (x != ROW))",
        "class Fn:\n    def __call__(self, x):\n        return x * (x != ROW)\nfn = Fn()",
        "row = ROW\ndef fn(x, row=row):\n    return x * (x != row)",
        "row = ROW\ndef fn(x, *, row=row):\n    return x * (x != row)",
    ],
)
def test_an_edit_in_a_notebook_that_changes_one_row_is_noticed(tmp_path, cell):
    code = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for row in 7777, 7779:
            shell.run_cell("import jaxload, numpy as np\\n" + sys.argv[1].replace("ROW", str(row)), store_history=True)
            shell.run_cell(f"print(jaxload.cache(jaxload.map_batches(range(50_000), fn), {sys.argv[2]!r})[{row}])")
    """
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    assert python(code, cell, tmp_path / "cache", env=environment).stdout.split() == ["0", "0"]
