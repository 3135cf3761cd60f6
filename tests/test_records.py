"""Tar, TFRecord, ArrayRecord, Megatron and token files, and their indexes."""

import gzip
import os
import pickle
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import webdataset
import writers
from helpers import assert_serves, flat, lists, python, ragged

import jaxload

TENSORFLOW = Path(__file__).parent / "stored/tensorflow"  # written by tf.io.TFRecordWriter; the second is gzip
EXAMPLES = {
    "id": np.arange(6) - 2,
    "score": np.float32(np.arange(6) / 2),
    "image": ragged([bytes([i]) * i for i in range(6)]),
    "pair": np.array([[i, 2**30] for i in range(6)]),
    "tokens": ragged([list(range(i)) for i in range(6)], int),
    "words": np.fromiter(([b"a"] * i for i in range(6)), object),
    "label": np.array([0, 1, 2, 3, -1, 5]),
}


def test_tar_shards_as_webdataset_writes_and_reads_them(tmp_path):
    with webdataset.ShardWriter(f"{tmp_path}/train-%03d.tar", maxcount=4, verbose=0) as writer:
        for i in range(10):
            writer.write(
                {"__key__": f"a/{i:04}", "txt": "x" * 300 * i, "cls": i, **({"seg.png": b"!"} if i > 7 else {})}
            )
    pattern = f"{tmp_path}/train-{{000..002}}.tar"
    samples = list(webdataset.WebDataset(pattern, shardshuffle=False))
    expected = {name: ragged([each.get(name) for each in samples]) for name in ("__key__", "txt", "cls", "seg.png")}
    source = jaxload.from_tar(pattern)
    assert_serves(source, expected)
    assert_serves(source["cls"], expected["cls"])
    assert source.origin(5) == f"{tmp_path}/train-001.tar, sample 1 (a/0005)" and source["__key__"][9] == "a/0009"


@pytest.mark.parametrize("flags", ["", "--format=posix", "-z", "-j", "-J"])
def test_a_folder_as_gnu_tar_packs_it(tmp_path, flags):
    (folder := tmp_path / "v1.0" / ("long" * 40)).mkdir(parents=True)
    for name, text in {"a.txt": "1", "b.txt": "2", "a.JSON": "{}", "._a.txt": "litter", "README": "no"}.items():
        (folder / name).write_text(text)
    os.link(folder / "a.JSON", folder / "b.json")
    subprocess.run(f"tar -c {flags} -f all.tar ./v1.0", shell=True, cwd=tmp_path, check=True)
    rows = sorted(tuple(row.values()) for row in jaxload.from_tar(tmp_path / "all.tar"))
    assert rows == [(f"./v1.0/{folder.name}/{name}", b"{}", text) for name, text in (("a", b"1"), ("b", b"2"))]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2100],
        lambda data: data[:2048],
        lambda data: data[:2600],
        lambda data: data[:2050] + b"!" + data[2051:],
        lambda data: gzip.compress(data)[:-30],
        lambda data: data * 2,
    ],
    ids=["in a header", "between members", "in a member", "checksum", "gzip", "two archives"],
)
def test_a_damaged_tar_never_just_ends(tmp_path, damage):
    path = writers.tar(tmp_path / "bad.tar", [(f"{i}.bin", bytes([i + 1]) * 400) for i in range(4)])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"bad\.tar cannot be read after \d samples"):
        jaxload.from_tar(path)


def test_workers_make_the_same_indexes_and_raise_the_same_errors(tmp_path, monkeypatch):
    records = jaxload.from_tfrecord(TENSORFLOW, fill={"label": -1}, index=tmp_path / ".index", workers=2)
    assert_serves(records, EXAMPLES)
    for shard in "abc":
        path = writers.tar(tmp_path / f"{shard}.tar", [(f"{shard}{i}.bin", bytes(i)) for i in range(3)])
    expected = lists(jaxload.from_tar(tmp_path, index=tmp_path / ".other")[:])
    assert lists(jaxload.from_tar(tmp_path, workers=2)[:]) == expected
    with monkeypatch.context() as patched:
        patched.setattr("jaxload._formats.indexing.Workers", None)
        assert lists(jaxload.from_tar(tmp_path, workers=2)[:]) == expected
    os.truncate(path, 600)
    with pytest.raises(ValueError, match=r"c\.tar cannot be read after 1 samples"):
        jaxload.from_tar(tmp_path, workers=2)


def test_tensorflows_own_files(tmp_path):
    folder = shutil.copytree(TENSORFLOW, tmp_path / "pets")
    (folder / "dataset_info.json").write_text("{}")
    source = jaxload.from_tfrecord(folder, fill={"label": -1})
    assert_serves(source, EXAMPLES)
    assert_serves(source["pair"], EXAMPLES["pair"])
    assert source.origin(4) == f"{folder}/pets-train.tfrecord-00001-of-00002, record 1"
    with pytest.raises(ValueError, match=r"'label' has no value at .*00001-of-00002, record 1.*fill="):
        jaxload.from_tfrecord(folder)
    with pytest.raises(ValueError, match=r"record 0, is no tf\.train\.Example.*parse=False"):
        jaxload.from_tfrecord(folder / "sequence.example")
    assert (
        "False"
        in python(
            f"import sys, jaxload; jaxload.from_tfrecord('{folder}', 'id')[0]; print('tensorflow' in sys.modules)"
        ).stdout
    )


@pytest.mark.parametrize("options", ["group_size:1", "group_size:4,zstd"])
def test_array_record(tmp_path, options):
    records = jaxload.from_tfrecord(TENSORFLOW, parse=False)[:]
    for index, part in enumerate(np.split(records, [4, 4])):
        writers.array_record(tmp_path / f"pets-train.array_record-0000{index}-of-00003", part, options)
    assert_serves(jaxload.from_array_record(tmp_path), records)
    assert_serves(jaxload.from_array_record(tmp_path, parse=True, fill={"label": -1}), EXAMPLES)
    os.truncate(tmp_path / "pets-train.array_record-00002-of-00003", 100)
    with pytest.raises(ValueError, match="00002-of-00003 is no whole ArrayRecord"):
        jaxload.from_array_record(tmp_path)


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_damaged_record_is_named_and_can_be_passed_over(tmp_path, kind):
    records = jaxload.from_tfrecord(TENSORFLOW, parse=False)[:]
    write, options = getattr(writers, kind), ["group_size:1,uncompressed"] * (kind == "array_record")
    path = write(tmp_path / f"a.{kind}", records, *options)
    path.write_bytes(path.read_bytes().replace(b"\3\3\3", b"\3\4\3"))
    source = getattr(jaxload, f"from_{kind}")(path, ["id"], parse=True)
    with pytest.raises(ValueError, match=rf"a\.{kind}, record 3"):
        source[:]
    batch, mask = flat(jaxload.epoch_iter(None, source, 4, shuffle=False, max_bad_rows=1))
    assert batch["id"][mask].tolist() == [-2, -1, 0, 2, 3]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", [25, 33, 36])
def test_a_cut_tfrecord(tmp_path, pack, end):
    path = writers.tfrecord(tmp_path / "cut.tfrecord", [b"abcd"] * 2)
    path.write_bytes(pack(path.read_bytes()[:end]))
    with pytest.raises(ValueError, match=r"cut\.tfrecord, record 1"):
        jaxload.from_tfrecord(path, parse=False)


def test_lengths_that_headers_merely_claim_are_refused_under_a_memory_cap(tmp_path):
    import tarfile

    head = struct.pack("<Q", 2**31 - 9)
    (tmp_path / "a.tfrecord").write_bytes(head + writers.checksum(head) + b"abc")
    (tmp_path / "b.tfrecord").write_bytes(gzip.compress(head + writers.checksum(head) + b"abc"))
    (info := tarfile.TarInfo("x")).type, info.size = tarfile.GNUTYPE_LONGNAME, 2**32
    (tmp_path / "c.tar").write_bytes(info.tobuf() + bytes(2048))
    (tmp_path / "d.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2**40, 2**40))
    (tmp_path / "d.bin").touch()
    result = python(
        """
        import resource, psutil, jaxload, google_crc32c
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27,) * 2)
        for kind, name in ("tfrecord", "a.tfrecord"), ("tfrecord", "b.tfrecord"), ("tar", "c.tar"), ("megatron", "d"):
            try:
                getattr(jaxload, "from_" + kind)(name, **{"parse": False} if kind == "tfrecord" else {})
            except ValueError as error:
                print(f"/{name}" in str(error))
        """,
        cwd=tmp_path,
    )
    assert result.stdout.split() == ["True"] * 4, result.stderr


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron(tmp_path, dtype):
    prefix = writers.megatron(tmp_path / "corpus", [[[1, 2], [3]], [[]], [[4, 5, 6, 7]]], dtype)
    expected = ragged([[1, 2, 3], [], [4, 5, 6, 7]], np.int32)
    for name in prefix, f"{prefix}.bin", tmp_path, tmp_path / "c*":
        assert_serves(jaxload.from_megatron(name), expected)
    twice = jaxload.from_megatron([prefix, prefix])
    for view in jaxload.pack, jaxload.concat_split:
        assert lists(view(twice, 5)[:]) == lists(view(np.tile(expected, 2), 5)[:])
    assert jaxload.from_tokens(f"{prefix}.bin")[:].tolist() == [1, 2, 3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match=r"corpus\.idx says, not uint8"):
        jaxload.from_tokens(f"{prefix}.bin", np.uint8)
    os.truncate(f"{prefix}.bin", 5 * np.dtype(dtype).itemsize)
    with pytest.raises(ValueError, match=r"corpus\.bin .* document 2"):
        jaxload.from_megatron(prefix)


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, np.uint16), (20240801, 7, np.uint32)])
def test_an_llm_c_shard(tmp_path, magic, version, dtype):
    (path := tmp_path / "a.bin").write_bytes(
        np.int32([magic, version, 3] + [0] * 253).tobytes() + dtype([7, 8, 9]).tobytes()
    )
    assert jaxload.from_tokens(path)[:].tolist() == jaxload.from_tokens(path, dtype)[:].tolist() == [7, 8, 9]
    with pytest.raises(ValueError, match="header says, not int8"):
        jaxload.from_tokens(path, np.int8)
    os.truncate(path, 1028)
    with pytest.raises(ValueError, match="claims 3 tokens"):
        jaxload.from_tokens(path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123456789\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (POINTER, "git lfs pull"),
        (b"PK\3\4abcd", "zip"),
        (b"PAR1abcd", "Parquet"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (gzip.compress(b"ab"), "compressed"),
        (pickle.dumps([1, 2, 3]), "pickle"),
        (struct.pack("<Q", 8) + b'{"a":{}}', "safetensors"),
        (b"<!DOCTYPE html>" + b" " * 99, "is text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_tokens(tmp_path, data, message):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jaxload.from_tokens(tmp_path / "a.bin", np.uint16)


def test_raw_tokens_need_a_dtype_and_no_reader_takes_a_pointer(tmp_path):
    (tmp_path / "a.txt").write_bytes(POINTER)
    (tmp_path / "a.bin").write_bytes(bytes(8))
    with pytest.raises(TypeError, match="Pass the dtype"):
        jaxload.from_tokens(tmp_path / "a.bin")
    for read in jaxload.from_lines, jaxload.from_csv, jaxload.from_parquet, jaxload.from_tar:
        with pytest.raises(ValueError, match="Git LFS pointer"):
            read(tmp_path / "a.txt")


INDEXED = {
    "lines": lambda path, texts: path.write_text("\n".join(texts)),
    "jsonl": lambda path, texts: path.write_text("\n".join(f'{{"a": "{text}"}}' for text in texts)),
    "csv": lambda path, texts: path.write_text("\n".join(["a", *texts])),
    "tar": lambda path, texts: writers.tar(path, [(f"{i}.a", text.encode()) for i, text in enumerate(texts)]),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_an_index_is_kept_and_never_stale(tmp_path, monkeypatch, kind):
    def texts(index=tmp_path / "index"):
        rows = getattr(jaxload, f"from_{kind}")(path, index=index)[:]
        return [row if isinstance(row, str) else row.decode() for row in (rows if kind == "lines" else rows["a"])]

    INDEXED[kind](path := tmp_path / "data", ["a", "bcd"])
    before = path.stat()
    assert texts() == texts("/proc/unwritable") == ["a", "bcd"]
    with monkeypatch.context() as patch:
        patch.setattr("jaxload._storage.files.File.contents", None)
        assert texts() == ["a", "bcd"]
    INDEXED[kind](path, ["abc", "d"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts() == ["abc", "d"]
    (kept,) = (tmp_path / "index").iterdir()
    kept.write_bytes(kept.read_bytes()[:-12] + b"\1" + kept.read_bytes()[-11:])
    assert texts() == ["abc", "d"]
