"""A listing has every data file once, and nothing else."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxload


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_links_repeat_no_file(tmp_path):
    write(tmp_path, {"data/v2/a.txt": "a", "data/.store/b.txt": "b", "outside/c.txt": "c"})
    root = tmp_path / "data"
    links = {
        "latest": "v2",
        "self": ".",
        "again": ".",
        "up": "..",
        "alias.txt": "v2/a.txt",
        "w": ".store",
        "x": "../outside",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    for files in root, root / "**/*.txt", root / "[lvwx]*/*.txt":
        assert jaxload.from_lines(files).paths == [f"{root}/{name}" for name in ("v2/a.txt", "w/b.txt", "x/c.txt")]


def test_what_describes_the_data_is_not_data(tmp_path):
    write(
        tmp_path,
        {"a/x.jsonl": '{"a": "b"}', "a/dataset_info.json": '{"c": "d"}', "b/part-00000": "row", "b/README": "no"},
    )
    assert len(jaxload.from_jsonl(tmp_path / "a")) == len(jaxload.from_lines(tmp_path / "b")) == 1
    assert jaxload.from_files(tmp_path / "b/*")[:].tolist() == [b"row"]
    assert jaxload.from_lines(tmp_path / "b/READ*")[0] == "no"
    write(tmp_path, {"a/state.json": '{"c": "d"}'})
    with pytest.raises(ValueError, match=r"several kinds, such as state\.json and x\.jsonl"):
        jaxload.from_jsonl(tmp_path / "a")


def test_parquet_in_folders_and_under_longer_names(tmp_path):
    (tmp_path / "c.parquet").mkdir()
    for value, name in enumerate(["a.parquet", "b.parquet.gzip", "c.parquet/part-0.snappy.parquet"]):
        pq.write_table(pa.table({"x": [value]}), tmp_path / name)
    assert jaxload.from_parquet(tmp_path)["x"][:].tolist() == [0, 1, 2]
    assert jaxload.from_parquet(tmp_path / "*.parquet")["x"][:].tolist() == [0, 2]


def test_numbered_files_beside_other_leaves(tmp_path):
    paths = [tmp_path / f"{index}.npy" for index in range(12)]
    for index, path in enumerate(paths):
        np.save(path, [index])
    for source in jaxload.from_npy_files(tmp_path), jaxload.from_npy(tmp_path / "*.npy"), jaxload.from_files(tmp_path):
        for view in source, jaxload.map_batches(source, lambda x: x):
            with pytest.raises(ValueError, match=r"10\.npy before 2\.npy.*as a list"):
                jaxload.epoch_iter(None, (view, np.arange(12)), 4, shuffle=False)
        assert len(jaxload.subset((source, jaxload.from_npy(tmp_path), range(12)), slice(None))) == 12
    for files in paths, f"{tmp_path}/{{0..11}}.npy":
        x, y = jaxload.subset((jaxload.from_npy(files), np.arange(12)), slice(None))[:]
        assert x.tolist() == y.tolist()


def test_ranges_in_names(tmp_path):
    write(tmp_path, {f"{a}-{b:02}.txt": f"{a}{b}" for a in (1, 2) for b in (9, 10)} | {"{1..2}.txt": "literal"})
    assert jaxload.from_lines(tmp_path / "{1..2}-{09..10}.txt")[:].tolist() == ["19", "110", "29", "210"]
    assert jaxload.from_lines(tmp_path / "{1..2}.txt")[0] == "literal"
    with pytest.raises(FileNotFoundError, match=r"1-11\.txt"):
        jaxload.from_lines(tmp_path / "1-{09..11}.txt")
    with pytest.raises(ValueError, match="must rise"):
        jaxload.from_lines(tmp_path / "{0..999999999999}.txt")


def test_an_empty_compressed_file_is_no_file_of_no_rows(tmp_path):
    (tmp_path / "a.txt.gz").touch()
    for read in jaxload.from_lines, lambda files: jaxload.stream_iter(None, files, 1, shuffle=False):
        with pytest.raises(ValueError, match=r"a\.txt\.gz has no bytes"):
            read(tmp_path)
