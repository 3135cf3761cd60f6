import os
import struct

import numpy as np
import pytest
from helpers import assert_serves, flat, lists, python, ragged

import jaxload

VALUES = np.arange(120, dtype=np.int16).reshape(20, 2, 3)
FORMS = [(VALUES, (1, 0)), (np.asfortranarray(VALUES), (2, 0)), (VALUES.astype(">i2"), (3, 0))]


def save(path, array, version=None):
    with open(path, "wb") as stream:
        np.lib.format.write_array(stream, array, version)
    return path


@pytest.mark.parametrize(("array", "version"), FORMS)
def test_npy_in_any_form(tmp_path, array, version):
    assert_serves(jaxload.from_npy(save(tmp_path / "x.npy", array, version)), VALUES)


def test_npy_with_unicode_fields(tmp_path):
    array = np.array([(1, 2.5)], [("größe", "i4"), ("重さ", "f8")])
    np.testing.assert_array_equal(jaxload.from_npy(save(tmp_path / "x.npy", array, (3, 0)))[:], array, strict=True)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_parts(tmp_path, write):
    for index, part in enumerate([VALUES[:9], VALUES[:0], VALUES[9:]]):
        write(tmp_path / f"{index}.npz", x=np.asfortranarray(part), y=part[:, 0, 0].astype(float))
    assert_serves(jaxload.from_npy(tmp_path), {"x": VALUES, "y": VALUES[:, 0, 0].astype(float)})


def test_folders_globs_and_lists(tmp_path, monkeypatch):
    folder = tmp_path / "data [1]"
    for name, value in ("b", 2), ("a", 1), ("sub/c", 3), (".hidden", 9), (".ipynb_checkpoints/a", 9), ("__MACOSX/a", 9):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        np.save(folder / f"{name}.npy", [value])
    (folder / "README.txt").write_text("notes")
    monkeypatch.chdir(folder)
    sources = [
        jaxload.from_npy(files)
        for files in (folder, f"{folder}/", f"file://{folder}", "**/*.npy", "*.npy", ["b.npy", "a.npy"])
    ]
    monkeypatch.chdir(tmp_path)
    assert [source[:].tolist() for source in sources] == [[1, 2, 3]] * 4 + [[1, 2], [2, 1]]
    for missing in "none.npy", "*.npy", [folder / "a.npy", "none.npy"]:
        with pytest.raises(FileNotFoundError, match=r"(none|\*)\.npy"):
            jaxload.from_npy(missing)


def test_parts_that_differ(tmp_path):
    narrow, wide = save(tmp_path / "a.npy", np.uint8([255])), save(tmp_path / "b.npy", np.int16([-300]))
    assert_serves(jaxload.from_npy([narrow, wide]), np.int16([255, -300]), batch_size=1)
    for other in np.float32([1]), VALUES:
        with pytest.raises(ValueError, match=r"a\.npy.*c\.npy"):
            jaxload.from_npy([narrow, save(tmp_path / "c.npy", other)])


def header(text):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(text)) + text


@pytest.mark.parametrize("read", [jaxload.from_npy, jaxload.from_npy_files])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: b"",
        lambda data: b"hello, world",
        lambda data: b"PK" + data,
        lambda data: b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
        lambda data: header(b"{'descr': '<f8', 'fortran_order': False, 'shape': (1000000000000, 1000000000000)}"),
        lambda data: header(b"{'descr': '<f8', 'fortran_order': False, 'shape': (-1, 2)}"),
        lambda data: header(b"{'descr': '|O', 'fortran_order': False, 'shape': (1,)}") + data,
    ],
)
def test_damaged_and_pickled_files(tmp_path, read, damage):
    path = save(tmp_path / "bad.npy", VALUES)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"bad\.npy"):
        read(path)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("first", range(3))
def test_npy_files_in_mixed_forms(tmp_path, direct, first):
    for index, row in enumerate(VALUES):
        form, version = FORMS[(index + first) % 3]
        save(
            tmp_path / f"{index:02}.npy",
            np.array(row, form.dtype, order="F" if form.flags.f_contiguous else "C"),
            version,
        )
    source = jaxload.from_npy_files(tmp_path, direct=direct)
    assert_serves(source, VALUES, 6, last_batch="pad", shuffle=jaxload.LocalShuffle(3), shard=(1, 3))
    assert_serves(source, VALUES)


@pytest.mark.parametrize("direct", [False, True])
def test_ragged_npy_files_around_a_page(tmp_path, direct):
    rows = [np.arange(size).astype(np.uint8) for size in (0, 1, 383, 384, 3967, 3968, 3969, 8064, 100_001)]
    paths = [save(tmp_path / f"{index}.npy", row) for index, row in enumerate(rows)]
    assert_serves(jaxload.from_npy_files(paths, ragged=True, direct=direct), ragged(rows))
    with pytest.raises(ValueError, match=r"2\.npy holds uint8\[383\].*ragged=True"):
        jaxload.from_npy_files(paths[1:], direct=direct)[:]


def test_scalar_npy_files(tmp_path):
    assert jaxload.from_npy_files([save(tmp_path / f"{i}.npy", np.array(i)) for i in range(3)])[:].tolist() == [0, 1, 2]


def test_a_row_file_that_is_cut_short_or_gone(tmp_path):
    paths = [save(tmp_path / f"{index}.npy", row) for index, row in enumerate(VALUES[:3])]
    source = jaxload.from_npy_files(paths)
    os.truncate(paths[1], 130)
    paths[2].unlink()
    for row, error in (1, ValueError), (2, FileNotFoundError):
        with pytest.raises(error, match=rf"{row}\.npy"):
            source[row]


def test_from_files(tmp_path):
    contents = [b"ab\0", b"", b"\0c"]
    for index, data in enumerate(contents):
        (tmp_path / f"{index}.bin").write_bytes(data)
    assert flat(jaxload.epoch_iter(None, jaxload.from_files(tmp_path), 2, shuffle=False)).tolist() == contents
    assert_serves(
        jaxload.from_files(tmp_path, lambda path: {"size": os.path.getsize(path)}), {"size": np.array([3, 0, 2])}
    )
    with pytest.raises(ZeroDivisionError, match=r"1\.bin"):
        jaxload.from_files(tmp_path, lambda path: 1 / os.path.getsize(path))[:]


def test_tokens(tmp_path):
    path = tmp_path / "tokens.bin"
    np.uint32([128_000, 1, 2**31]).tofile(path)
    np.testing.assert_array_equal(jaxload.from_tokens(path, np.uint32)[:2], np.int32([128_000, 1]), strict=True)
    with pytest.raises(ValueError, match=r"tokens\.bin holds 2147483648"):
        jaxload.from_tokens(path, np.uint32)[2]
    with pytest.raises(ValueError, match=r"tokens\.bin has 12 bytes"):
        jaxload.from_tokens(path, np.uint64)
    with pytest.raises(TypeError, match="integer"):
        jaxload.from_tokens(path, np.float32)
    save(path, np.uint16([5, 6]))
    assert jaxload.from_tokens(path, "uint16")[:].tolist() == [5, 6]
    with pytest.raises(ValueError, match="from_npy"):
        jaxload.from_tokens(path, np.uint32)


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (5, None), (9, 8), (40, 3), (4, 7)])
def test_windows_across_files(tmp_path, length, stride):
    tokens = np.arange(100, dtype=np.uint16)
    for index, part in enumerate(np.split(tokens, [30, 30, 33])):
        part.tofile(tmp_path / f"{index}.bin")
    expected = np.array([tokens[at : at + length] for at in range(0, 101 - length, stride or length)], np.int32)
    assert_serves(jaxload.windows(jaxload.from_tokens(tmp_path, np.uint16), length, stride), expected)


def test_offsets_past_32_bits(tmp_path):
    with open(tmp_path / "sparse.bin", "wb") as stream:
        stream.seek(2 * (2**32 + 4))
        stream.write(np.uint16([1, 2, 3, 4]).tobytes())
    rows = jaxload.windows(jaxload.from_tokens(tmp_path / "sparse.bin", np.uint16), 4, stride=1)
    assert lists(jaxload.batch_at(None, rows, 1, step=2**32 + 4, shuffle=False)) == [[1, 2, 3, 4]]


def test_thousands_of_files_with_few_descriptors(tmp_path):
    for index in range(2000):
        np.save(tmp_path / f"{index:04}.npy", [index])
        np.savez_compressed(tmp_path / f"{index:04}.npz", x=[index])
        (tmp_path / f"{index:04}.txt").write_text(f"{index}\n")
    result = python(
        """
        import os, resource, sys, jax, jaxload, numpy as np
        key, folder = jax.random.key(0), sys.argv[1]
        limit = len(os.listdir("/dev/fd")) + 60  # a GPU's driver holds many
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        parts = jaxload.from_npy(folder + "/*.npy"), jaxload.from_npy(folder + "/*.npz")
        data = parts, jaxload.from_npy_files(folder), jaxload.from_lines(folder + "/*.txt")
        rows = [(a, z["x"], b[:, 0], c.astype(int)) for (a, z), b, c in jaxload.epoch_iter(key, data, 50, epoch=0)]
        lines = np.concatenate(list(jaxload.stream_iter(key, folder + "/*.txt", 50, epoch=0)))
        print(np.sum(rows), lines.astype(int).sum())
        """,
        tmp_path,
    )
    assert result.stdout.split() == [str(4 * 1999000), "1999000"], result.stderr


def test_an_index_beside_the_tokens_is_not_read_as_tokens(tmp_path):
    np.uint16([1, 2]).tofile(tmp_path / "train.bin")
    (tmp_path / "meta.json").write_text("{}")
    for files in tmp_path, tmp_path / "*":
        with pytest.raises(ValueError, match=r"meta\.json and train\.bin"):
            jaxload.from_tokens(files, np.uint16)
    assert jaxload.from_tokens(tmp_path / "*.bin", np.uint16)[:].tolist() == [1, 2]


def test_an_npz_of_several_lengths(tmp_path):
    np.savez(tmp_path / "mnist.npz", train=np.zeros(3), test=np.zeros(2))
    with pytest.raises(ValueError, match=r"mnist\.npz.*'train': 3.*columns="):
        jaxload.from_npy(tmp_path)


@pytest.mark.parametrize("maps", [True, False])
def test_a_few_rows_from_each_of_many_files(tmp_path, monkeypatch, maps):
    if not maps:
        monkeypatch.setattr("jaxload._storage.files.LocalFile.kept_map", lambda _: None)
    values, rows = np.arange(36), np.random.default_rng(0).integers(36, size=50)
    for number, part in enumerate(np.split(values, 12)):
        save(tmp_path / f"{number:02}.npy", part)
        (tmp_path / f"{number:02}.txt").write_text("".join(f"{'x' * value}\n" for value in part))
    numbers, lines = jaxload.from_npy(tmp_path / "*.npy"), jaxload.from_lines(tmp_path / "*.txt")
    assert numbers[rows].tolist() == list(map(len, lines[rows])) == rows.tolist()
    os.truncate(tmp_path / "07.npy", 0)
    with pytest.raises(OSError, match="07.npy has changed"):
        numbers[rows]


def test_a_value_that_does_not_fit_is_blamed_on_its_own_file(tmp_path):
    for number in range(12):
        save(tmp_path / f"{number:02}.npy", np.array([1, 2**31 if number == 7 else 2], np.uint32))
    with pytest.raises(ValueError, match=f"07.npy holds {2**31} as uint32"):
        jaxload.from_tokens(tmp_path / "*.npy")[::-1]
