import gzip
import http.server
import json
import re
import threading
import time
import zipfile
from collections import Counter

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_serves, flat, ragged
from moto.server import ThreadedMotoServer
from PIL import Image

import jaxload
from jaxload._read import chunked, remote

VALUES = np.arange(240, dtype=np.int32).reshape(60, 4)
LINES = ragged([json.dumps({"x": row}) for row in VALUES.tolist()])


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
    np.save(root / "large.npy", np.arange(100_000, dtype=np.int32))
    return root


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges, and suffers the faults that a test queues on its server."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not span or self.server.ignore_ranges:
            return super().do_GET()
        fault = self.server.faults.pop() if self.server.faults else None
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()[int(span[1]) : int(span[2]) + 1]
        self.server.sent[self.path] += len(data)
        if fault == "stall":
            time.sleep(1)
        if fault in ("stall", "reset"):
            return self.connection.close()
        self.send_response(503 if fault == "busy" else 206)
        self.send_header("Content-Length", str(len(data) // 2 if fault == "short" else len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault in ("short", "cut") else data)


@pytest.fixture
def server(root, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.01,) * 3)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=root))
    server.faults, server.sent, server.ignore_ranges = [], Counter(), False
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def s3(root):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "dummy", "secret": "dummy"}
    system = fsspec.filesystem("s3", **options)
    system.mkdir("bucket")
    system.put(f"{root}/", "bucket/data", recursive=True)
    yield "s3://bucket/data", {"storage_options": options}
    server.stop()


@pytest.mark.parametrize("scheme", ["http", "http without ranges", "s3"])
@pytest.mark.parametrize("shuffle", [True, jaxload.BlockShuffle(8, 2)])
def test_every_source_at_a_url(request, server, monkeypatch, key, scheme, shuffle):
    monkeypatch.setattr("jaxload._read.npy.CHUNK_BYTES", 200)
    monkeypatch.setattr("jaxload._read.lines.CHUNK_BYTES", 400)
    url, options = request.getfixturevalue("s3") if scheme == "s3" else (server.url, {})
    server.ignore_ranges = "without" in scheme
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
        (jaxload.from_files(f"{url}/tokens.bin", **options), ragged([VALUES.tobytes()])),
        (
            jaxload.from_images(f"{url}/images", (1, 1), **options),
            {"image": np.uint8([0, 1, 2]).repeat(3).reshape(3, 1, 1, 3), "label": np.array([0, 0, 1])},
        ),
    ]:
        assert_serves(source, expected, shuffle=shuffle)
    assert sorted(flat(jaxload.stream_iter(key, f"{url}/x.jsonl.gz", 7, epoch=0, **options))) == sorted(LINES)
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        jaxload.from_npy(f"{url}/absent.npy", **options)


@pytest.mark.parametrize(
    ("shuffle", "fetches", "on_disk"),
    [
        (True, 1, True),
        (False, 1, False),
        (jaxload.BlockShuffle(2500, 2), 1.5, False),
        (jaxload.BlockShuffle(50, 2), 3, True),
    ],
)
def test_data_of_ten_budgets_is_fetched_about_once(server, monkeypatch, key, shuffle, fetches, on_disk):
    monkeypatch.setattr("jaxload._read.npy.CHUNK_BYTES", 4000)
    monkeypatch.setattr(chunked, "MEMORY", 40_000)
    source = jaxload.from_npy(f"{server.url}/large.npy")
    for epoch in range(3):
        server.sent.clear()
        rows = flat(jaxload.epoch_iter(key, source, 100, epoch=epoch, shuffle=shuffle, prefetch=6))
        assert sorted(rows.tolist()) == list(range(100_000))
        assert server.sent["/large.npy"] <= fetches * 400_000
        assert source._held <= 60_000 and (source._spill is not None) == on_disk


@pytest.mark.parametrize("fault", ["stall", "reset", "cut", "short", "busy"])
def test_a_passing_fault_is_retried_and_a_lasting_one_named(server, monkeypatch, fault):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.3)
    sources = [jaxload.from_npy(f"{server.url}/parts/0.npy?signature=hush") for _ in range(2)]
    server.faults[:] = [fault] * 2
    np.testing.assert_array_equal(sources[0][:], VALUES[:20])
    server.faults[:] = [fault] * 100
    with pytest.raises(OSError, match=r"parts/0\.npy cannot be read") as error:
        sources[1][:]
    assert "hush" not in str(error.getrepr(style="native").reprcrash) + repr(error.value.__cause__)
    server.faults.clear()
    np.testing.assert_array_equal(sources[1][:], VALUES[:20])


def test_an_object_replaced_mid_epoch(s3):
    url, options = s3
    system = fsspec.filesystem("s3", **options["storage_options"])
    system.pipe(f"{url}/changing.bin", bytes(8))
    source = jaxload.from_tokens(f"{url}/changing.bin", np.uint16, **options)
    system.pipe(f"{url}/changing.bin", b"12345678")
    with pytest.raises(OSError, match=r"changing\.bin has changed"):
        source[:]


def test_chained_urls(tmp_path):
    for name in "ab":
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("text/1.txt", name)
            archive.writestr("text/.ipynb_checkpoints/1.txt", "litter")
    urls = [f"zip://text/1.txt::{tmp_path}/a.zip", f"zip://text/**/*.txt::{tmp_path}/b.zip"]
    assert jaxload.from_lines(urls)[:].tolist() == ["a", "b"]
