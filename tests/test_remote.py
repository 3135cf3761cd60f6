import gzip
import itertools
import json
import pickle
import shutil
import threading
import traceback
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers
import writers
from helpers import assert_serves, flat, lists, python, ragged
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxload
from jaxload._storage import clients, remote
from jaxload._storage.joining import joined

VALUES = np.arange(240, dtype=np.int32).reshape(60, 4)
LINES = ragged([json.dumps({"x": row}) for row in VALUES.tolist()])

BYTES = ragged([line.encode() for line in LINES])
FIRST, SECOND = "a" * 40, "b" * 40  # commits
S3 = pytest.param("s3", marks=pytest.mark.xdist_group("s3"))  # so that only one server is started


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for folder in "parts", "rows", "images/a", "images/b":
        (root / folder).mkdir(parents=True)
    for index in range(3):
        np.save(root / f"parts/{index}.npy", VALUES[20 * index :][:20])
        np.save(root / f"rows/{index}.npy", VALUES[index])
        Image.new("L", (4, 4), index).save(root / f"images/{'aab'[index]}/{index}.png")
    np.save(root / "fortran.npy", np.asfortranarray(VALUES))
    np.savez(root / "x.npz", x=VALUES)
    np.savez_compressed(root / "small.npz", x=VALUES)
    VALUES.tofile(root / "tokens.bin")
    (root / "x.jsonl").write_text("\n".join(LINES))
    (root / "x.jsonl.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    pq.write_table(pa.table({"x": list(VALUES)}), root / "x.parquet", row_group_size=7)
    (root / "x.csv").write_text("\n".join(["a", *map(str, VALUES[:, 0])]))
    writers.tar(root / "x.tar", [(f"{index}.a", data) for index, data in enumerate(BYTES)])
    writers.tfrecord(root / "x.tfrecord", BYTES)
    if writers.HAS_ARRAY_RECORD:
        writers.array_record(root / "x.array_record", BYTES)
    writers.megatron(root / "m", VALUES[:, None])
    return root


@pytest.fixture
def server(root, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.01,) * 3)
    with servers.serving(root) as server:
        yield server


@pytest.fixture
def place(request, root, server, tmp_path, monkeypatch):
    """The URL of a copy of `root` under some scheme, its options, and its server."""
    if request.param == "s3":
        options = request.getfixturevalue("s3")
        fsspec.filesystem("s3", **options).put(f"{root}/", f"bucket/{tmp_path.name}", recursive=True)
        yield f"s3://bucket/{tmp_path.name}", {"storage_options": options}, None
        return
    shutil.copytree(root, tmp_path / "served" / (FIRST if request.param == "hf" else "data"))
    if request.param == "hf":  # the environment may set a timeout for the real Hub that is too long for a socket
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 30)
    handler = {"gs": servers.Gcs, "hf": servers.Hub, "webhdfs": servers.WebHdfs}.get(request.param, servers.Web)
    with servers.serving(tmp_path / "served", handler) as server:
        server.head, server.ignore_ranges, server.offers_gzip = (
            FIRST,
            "without" in request.param,
            handler is servers.Web,
        )
        url, options = {
            "gs": ("gs://bucket/data", {"endpoint_url": server.url, "token": "anon", "project": "dummy"}),
            "hf": ("hf://datasets/user/set", {"endpoint": server.url, "token": False}),
            "webhdfs": (f"webhdfs://127.0.0.1:{server.server_port}/data", {}),
        }.get(request.param, (f"{server.url}/data", {}))
        yield url, {"storage_options": options}, server


@pytest.fixture
def small_pieces(monkeypatch):
    for module in "streams", "remote", "files":
        monkeypatch.setattr(f"jaxload._storage.{module}.FETCH_BYTES", 1000)


@pytest.mark.parametrize("place", ["http", "http without ranges", S3, "gs", "hf", "webhdfs"], indirect=True)
def test_every_source_at_a_url(place, monkeypatch, key, small_pieces):
    monkeypatch.setattr("jaxload._storage.ranges.BLOCK_BYTES", 512)
    monkeypatch.setattr("jaxload._storage.ranges._SMALL_BYTES", 0)
    monkeypatch.setattr("jaxload._formats.text.BLOCK_BYTES", 400)
    url, options, _ = place
    for source, expected in [
        (jaxload.from_npy(f"{url}/parts/", **options), VALUES),
        (jaxload.from_npy(f"{url}/parts", **options), VALUES),
        (jaxload.from_npy(f"{url}/parts/*.npy", **options), VALUES),
        (jaxload.from_npy(f"{url}/fortran.npy", **options), VALUES),
        (jaxload.from_npy(f"{url}/x.npz", **options), {"x": VALUES}),
        (jaxload.from_npy(f"{url}/small.npz", **options), {"x": VALUES}),
        (jaxload.from_npy_files([f"{url}/rows/{index}.npy" for index in range(3)], **options), VALUES[:3]),
        (jaxload.windows(jaxload.from_tokens(f"{url}/tokens.bin", np.int32, **options), 4), VALUES),
        (jaxload.from_lines(f"{url}/x.jsonl", **options), LINES),
        (jaxload.from_jsonl(f"{url}/x.jsonl", **options), {"x": VALUES}),
        (jaxload.from_jsonl(f"{url}/x.jsonl.gz", **options), {"x": VALUES}),
        (jaxload.from_parquet(f"{url}/x.parquet", **options), {"x": VALUES}),
        (jaxload.from_csv(f"{url}/x.csv", **options), {"a": VALUES[:, 0]}),
        (jaxload.from_tar(f"{url}/x.tar", **options)["a"], BYTES),
        (jaxload.from_tfrecord(f"{url}/x.tfrecord", parse=False, **options), BYTES),
        (jaxload.from_megatron(f"{url}/m", **options), ragged(list(VALUES))),
        (jaxload.from_files(f"{url}/tokens.bin", **options), ragged([VALUES.tobytes()])),
        (
            jaxload.from_images(f"{url}/images", (1, 1), **options),
            {"image": np.uint8([0, 1, 2]).repeat(3).reshape(3, 1, 1, 3), "label": np.array([0, 0, 1])},
        ),
    ]:
        for shuffle in jaxload.BlockShuffle(8, 2), True:
            assert_serves(source, expected, 20, shuffle=shuffle)
    if writers.HAS_ARRAY_RECORD:
        for shuffle in jaxload.BlockShuffle(8, 2), True:
            assert_serves(jaxload.from_array_record(f"{url}/x.array_record", **options), BYTES, 20, shuffle=shuffle)
    assert sorted(flat(jaxload.stream_iter(key, f"{url}/x.jsonl.gz", 7, epoch=0, **options))) == sorted(LINES)
    folders = jaxload.from_files([f"{url}/rows/", f"{url}/tokens.bin", f"{url}/parts/*.npy", f"{url}/rows/"], **options)
    three = ["0.npy", "1.npy", "2.npy"]
    assert [path.rpartition("/")[2] for path in folders.paths] == [*three, "tokens.bin", *three, *three]
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        jaxload.from_npy(f"{url}/absent.npy", **options)


@pytest.mark.parametrize("fault", ["stall", "reset", "cut", "short", "busy", "shifted"])
def test_a_passing_fault_is_retried_and_a_lasting_one_named(server, monkeypatch, fault):
    monkeypatch.setattr(clients, "STALL_SECONDS", 0.3)
    sources = [jaxload.from_npy(f"{server.url}/parts/0.npy?signature=hush") for _ in range(2)]
    server.faults[:] = [fault] * 2
    np.testing.assert_array_equal(sources[0][:], VALUES[:20])
    server.faults[:] = [fault] * 100
    with pytest.raises(OSError, match=r"parts/0\.npy cannot be read") as error:
        sources[1][:]
    assert "hush" not in str(error.getrepr(style="native").reprcrash) + repr(error.value.__cause__)
    server.faults.clear()
    np.testing.assert_array_equal(sources[1][:], VALUES[:20])


@pytest.mark.parametrize("place", ["http", S3, "gs", "webhdfs"], indirect=True)
def test_a_file_replaced_by_one_of_its_size(place, tmp_path):
    url, options, server = place
    source = jaxload.from_tokens(f"{url}/tokens.bin", np.int32, **options)
    if server:
        (tmp_path / "served/data/tokens.bin").write_bytes(bytes(VALUES.nbytes))
    else:
        fsspec.filesystem("s3", **options["storage_options"]).pipe(f"{url}/tokens.bin", bytes(VALUES.nbytes))
    with pytest.raises(OSError, match=r"tokens\.bin has changed"):
        source[:]


@pytest.mark.parametrize("place", ["hf"], indirect=True)
def test_the_hub_is_read_at_one_commit_with_few_calls(place, key, tmp_path):
    url, options, server = place
    table = pa.table({"x": np.random.default_rng(0).random(200_000), "y": range(200_000)})
    pq.write_table(table, path := tmp_path / "served" / FIRST / "large.parquet", row_group_size=10_000)
    source, copy = (jaxload.from_parquet(f"{url}/large.parquet", **options) for _ in range(2))
    (tmp_path / "served" / SECOND).mkdir()
    (tmp_path / "served" / SECOND / path.name).write_bytes(bytes(path.stat().st_size))
    server.head = SECOND
    assert sorted(flat(jaxload.epoch_iter(key, source, 10_000, epoch=0))["y"].tolist()) == list(range(200_000))
    assert server.sent[path.name] < 1.1 * path.stat().st_size
    assert sum(target.startswith("/api") for _, target in server.requests) <= 6
    assert pickle.loads(pickle.dumps(copy))[5]["y"] == 5


@pytest.mark.parametrize("place", [S3, "gs", "webhdfs"], indirect=True)
def test_a_cache_and_an_index_at_a_url(place, monkeypatch):
    url, options, _ = place

    def build(scale):
        def prepare(file):
            return jaxload.map_batches(jaxload.from_npy(file, **options), lambda rows: list(rows * scale))

        return jaxload.cache_files(f"{url}/parts/", prepare, f"{url}/cache", version=scale, **options)

    for scale in 1, 1, 2:
        assert lists(build(scale)[:]) == (VALUES * scale).tolist()
    cached = jaxload.from_cache(f"{url}/cache", **options)
    assert jaxload.concat_split(cached, 12)[:]["tokens"].tolist() == (2 * VALUES).reshape(-1, 12).tolist()
    system, path = fsspec.core.url_to_fs(f"{url}/cache", **options["storage_options"])
    system.invalidate_cache()
    assert sum(name.endswith("values.npy") for name in system.find(path)) == 3
    jaxload.from_lines(f"{url}/x.jsonl", index=f"{url}/index", **options)
    monkeypatch.setattr("jaxload._storage.files.File.contents", None)
    assert_serves(jaxload.from_lines(f"{url}/x.jsonl", index=f"{url}/index", **options), LINES)


@pytest.mark.xdist_group("s3")
def test_s3_through_botocore_alone(s3, root):
    fsspec.filesystem("s3", **s3).put_file(root / "tokens.bin", "bucket/a b%2F#+.bin")
    for options in s3, {**s3, "config_kwargs": {"read_timeout": 9}}:
        assert jaxload.from_tokens("s3://bucket/a b%2F#+.bin", np.int32, storage_options=options)[7] == 7


def test_signed_urls_are_sent_as_they_are_and_never_shown(server):
    server.signature = "Signature=a%2Fb%3D"
    assert_serves(jaxload.from_npy(f"{server.url}/parts/0.npy?{server.signature}"), VALUES[:20])
    for url in f"{server.url}/x.npy?Signature=hush", f"simplecache::{server.url}/x.npy?Signature=hush":
        with pytest.raises(OSError, match=r"x\.npy") as error:
            jaxload.from_npy(url)
        assert "hush" not in "".join(traceback.format_exception(error.value.with_traceback(None)))


def test_an_outage_never_passes_for_bad_rows(server):
    source = jaxload.from_npy(f"{server.url}/parts/0.npy")
    server.faults[:] = ["busy"] * 100
    with pytest.raises(OSError, match="503"):
        next(jaxload.epoch_iter(None, jaxload.map_rows(source, abs), 4, shuffle=False, max_bad_rows=100))


def test_chained_urls(tmp_path):
    for name in "ab":
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("text/1.txt", name)
            archive.writestr("text/.ipynb_checkpoints/1.txt", "litter")
    urls = [f"zip://text/1.txt::{tmp_path}/a.zip", f"zip://text/**/*.txt::{tmp_path}/b.zip"]
    assert jaxload.from_lines(urls)[:].tolist() == ["a", "b"]


def test_workers_index_remote_files(server, tmp_path):
    assert_serves(jaxload.from_tar(f"{server.url}/x.tar", index=tmp_path, workers=1)["a"], BYTES)


def test_workers_leave_files_in_memory_to_their_process(root, tmp_path):
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/x.tar", (root / "x.tar").read_bytes())
    assert_serves(jaxload.from_tar(url, index=tmp_path, workers=1)["a"], BYTES)


def texts(folder, server, sizes):
    """The URLs of files with so many lines, each of 10 bytes, and all the lines."""
    files = [[f"{file:03} {line:05}" for line in range(size)] for file, size in enumerate(sizes)]
    for number, lines in enumerate(files):
        (folder / f"{number:03}.txt").write_text("".join(f"{line}\n" for line in lines))
    return [f"{server.url}/{number:03}.txt" for number in range(len(sizes))], [line for each in files for line in each]


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_stream_fetches_each_byte_once_and_keeps_its_order(tmp_path, key, small_pieces, ignore_ranges):
    with servers.serving(tmp_path) as server:
        urls, lines = texts(tmp_path, server, [1, 99, 100, 101, 0, 1234, *range(21, 60)])
        server.ignore_ranges = ignore_ranges
        assert flat(jaxload.stream_iter(None, urls, 50, shuffle=False)).tolist() == lines
        assert server.sent.total() == 10 * len(lines)
        near, far = (
            flat(jaxload.stream_iter(key, x, 50, epoch=0)).tolist() for x in (sorted(tmp_path.iterdir()), urls)
        )
        assert near == far


@pytest.mark.parametrize("sizes", [[10] * 6, [600]], ids=["files", "pieces"])
def test_a_stream_has_several_requests_under_way(tmp_path, small_pieces, sizes):
    together, turns, met = threading.Barrier(3), itertools.count(), []

    class Waiting(servers.Web):
        def send_bytes(self, path):
            if self.command == "GET" and self.headers["Range"] != "bytes=0-999" and next(turns) < 3:
                met.append(together.wait(30))
            super().send_bytes(path)

    with servers.serving(tmp_path, Waiting) as server:
        urls, lines = texts(tmp_path, server, sizes)
        assert flat(jaxload.stream_iter(None, urls, 10, shuffle=False)).tolist() == lines
    assert len(met) == 3


def test_small_remote_files_are_cached_many_at_once(tmp_path):
    together = threading.Barrier(20)

    def prepare(url):
        together.wait(30)
        return jaxload.from_lines(url)

    with servers.serving(tmp_path) as server:
        urls, lines = texts(tmp_path, server, [3] * 20)
        assert jaxload.cache_files(urls, prepare, tmp_path / "cache", version=1)[:].tolist() == lines


@pytest.mark.parametrize("kind", ["folders", "prefixes"])
def test_a_list_is_looked_up_all_at_once(tmp_path, kind):
    together, seen = threading.Barrier(6), set()

    class Waiting(servers.Web):
        def do_GET(self):
            if (number := self.route[1]) not in seen:
                seen.add(number)
                together.wait(30)
            super().do_GET()

        do_HEAD = do_GET

    for number in range(6):
        (tmp_path / str(number)).mkdir()
        writers.megatron(tmp_path / f"{number}/m", [[[number]]])
    with servers.serving(tmp_path, Waiting) as server:
        if kind == "prefixes":
            rows = jaxload.from_megatron([f"{server.url}/{number}/m" for number in range(6)])[:]
        else:
            rows = jaxload.from_tokens([f"{server.url}/{number}/*.bin" for number in range(6)])[:]
    assert np.hstack(rows).tolist() == list(range(6)) and not together.broken


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_opening_a_npz_takes_a_request_for_each_chosen_member(tmp_path, save, ignore_ranges):
    arrays = {name: np.random.default_rng(ord(name)).random(5000) for name in "abcde"}
    save(tmp_path / "x.npz", **arrays)
    with servers.serving(tmp_path) as server:
        server.ignore_ranges = ignore_ranges
        source = jaxload.from_npy(f"{server.url}/x.npz", ["d", "b"])
        assert sum(method == "GET" for method, _ in server.requests) == (1 if ignore_ranges else 2 + 2)
        np.testing.assert_equal(source[:], {name: arrays[name] for name in "db"})


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 60), st.integers(0, 20))), st.integers(0, 5))
def test_requests_hold_their_ranges_and_little_else(ranges, gap):
    which, starts, sizes = np.array(ranges, np.int64).reshape(-1, 3).T * [[1], [2**20], [2**20]]
    files, begins, ends, request = joined(which, starts, starts + sizes, gap * 2**20)
    assert ((files[request] == which) & (begins[request] <= starts) & (starts + sizes <= ends[request])).all()
    for number, (file, begin, end) in enumerate(zip(files, begins, ends)):
        assert begin == starts[request == number].min() and end in (starts + sizes)[which == file]
        assert np.ptp(starts[request == number]) < 2**25
        if number and files[number - 1] == file and begins[number - 1] >> 25 == begin >> 25:
            assert begin > ends[number - 1] + gap * 2**20


def test_a_file_fetched_early_fails_in_its_turn(tmp_path):
    with servers.serving(tmp_path) as server:
        urls, lines = texts(tmp_path, server, [10] * 5)
        batches = jaxload.stream_iter(None, urls, 10, shuffle=False)
        (tmp_path / "003.txt").unlink()
        assert flat(next(batches) for _ in range(3)).tolist() == lines[:30]
        with pytest.raises(FileNotFoundError, match=r"003\.txt"):
            next(batches)


@pytest.mark.parametrize("sizes", [[100] * 6, [600]], ids=["files", "pieces"])
def test_an_outage_that_only_early_requests_met_is_no_error(tmp_path, small_pieces, monkeypatch, sizes):
    monkeypatch.setattr(remote, "PAUSES", ())
    refused = set()

    class Once(servers.Web):
        def send_bytes(self, path):
            asked = path.name, self.headers["Range"]
            if (
                self.command == "HEAD"
                or asked in refused
                or asked[1] in ("bytes=0-999", "bytes=1000-1999") * (len(sizes) == 1)
            ):
                return super().send_bytes(path)
            refused.add(asked)
            return self.reply(503)

    with servers.serving(tmp_path, Once) as server:
        urls, lines = texts(tmp_path, server, sizes)
        assert flat(jaxload.stream_iter(None, urls, 10, shuffle=False)).tolist() == lines and len(refused) >= 4


def test_closing_a_stream_ends_its_early_requests(tmp_path):
    asked, hung_up = threading.Event(), threading.Event()

    class Stalling(servers.Web):
        def send_bytes(self, path):
            if self.command == "GET" and path.name == "002.txt":
                asked.set()
                self.connection.recv(1)
                self.close_connection = True
                return hung_up.set()
            return super().send_bytes(path)

    with servers.serving(tmp_path, Stalling) as server:
        batches = jaxload.stream_iter(None, texts(tmp_path, server, [100] * 6)[0], 10, shuffle=False, prefetch=0)
        next(batches)
        assert asked.wait(20)
        batches.close()
        assert hung_up.wait(20)


def test_a_program_ends_quietly_with_requests_under_way(tmp_path):
    class Stalling(servers.Web):
        def send_bytes(self, path):
            if self.command == "GET" and path.name > "001":
                ended.wait(60)
            super().send_bytes(path)

    with servers.serving(tmp_path, Stalling) as server:
        ended, (urls, _) = threading.Event(), texts(tmp_path, server, [1000] * 9)
        code = """
            import sys, jaxload
            left_open = [jaxload.stream_iter(None, sys.argv[1:], 1, shuffle=False, prefetch=n) for n in (0, None)]
            print(*map(next, left_open))
        """
        result = python(code, *urls)
        ended.set()
    assert (result.stdout, result.stderr) == ("['000 00000'] ['000 00000']\n", "")
