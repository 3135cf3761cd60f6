"""Data behind a server on 127.0.0.1, which counts the bytes."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
import urllib.request

import aiohttp
import fsspec
import numpy as np

import jaxload
from bench import data
from bench.harness import DATA, KEY, drain, figure, fresh_index, prepared, timed
from tests import servers

HOSTS, TOKENS = 64, 195_000


@contextlib.contextmanager
def serving(delay=0.0):
    """Gives a function from a local path to its URL, and one that says how many bytes have been sent."""
    url = f"http://127.0.0.1:{(port := servers.free_ports(1)[0])}"

    def sent():
        with urllib.request.urlopen(f"{url}/sent") as reply:
            return json.load(reply)

    with subprocess.Popen([sys.executable, "-m", "bench.server", DATA, str(port), str(delay)]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    sent()
                    break
                time.sleep(0.1)
            yield (lambda path: f"{url}/{path.relative_to(DATA)}"), sent
        finally:
            server.kill()


def sequences(url):
    return jaxload.windows(jaxload.from_tokens(url, np.uint16), 1025)


def token_share():
    path = data.tokens(TOKENS)
    with serving() as (url, sent):
        options = {"epoch": 0, "shard": (0, HOSTS), "last_batch": "drop"}
        batches = jaxload.epoch_iter(KEY, sequences(url(path)), 8 * HOSTS, **options)
        next(batches)
        first = sent()
        drain(batches)
        share = sent() / (path.stat().st_size / HOSTS)
    yield "Tokens: bytes that host 0 of 64 fetches in an epoch, default shuffle", f"{share:.2f}× its share"
    yield "Tokens: bytes before its first batch of 16 kB", f"{first / 1e3:.0f} kB"


def parquet_share(n=4 * 10**7):
    files = sorted(data.parquet(n).iterdir())
    share, order = sum(file.stat().st_size for file in files) / HOSTS, jaxload.BlockShuffle(100_000, 2, HOSTS)
    options = {"shuffle": order, "shard": (0, HOSTS), "num_steps": n // (1024 * HOSTS)}
    for name, halves in ("alone", [files]), ("in a mix of two", [files[::2], files[1::2]]):
        with serving() as (url, sent):
            sets = [jaxload.from_parquet(list(map(url, some)), index=fresh_index()) for some in halves]
            drain(jaxload.step_iter(KEY, jaxload.mix(sets, [1, 1]) if sets[1:] else sets[0], 1024 * HOSTS, **options))
            yield (
                f"Parquet, {name}: the same with `BlockShuffle(100_000, 2, shards=64)`",
                f"{sent() / share:.2f}× its share",
            )


def latency(steps=100, size=256):
    path = data.tokens(TOKENS)
    with serving(0.03) as (url, _):
        source, start = sequences(url(path)), time.perf_counter()
        drain(jaxload.step_iter(KEY, source, size * HOSTS, num_steps=steps, shard=(0, HOSTS)))
        ours, start = time.perf_counter() - start, time.perf_counter()
        starts = (np.random.default_rng(0).permutation(TOKENS)[: steps * size] * 2050).tolist()
        client = fsspec.filesystem("http", get_client=_session)
        client.cat_ranges([url(path)] * len(starts), starts, [at + 2050 for at in starts], batch_size=128)
        theirs = time.perf_counter() - start
    rates = (figure(steps * size / seconds) for seconds in (ours, theirs))
    yield "Rows of 2 kB a second, at 30 ms a request", "{}; fsspec's `cat_ranges` with 128 in flight, {}".format(*rates)


def many_sets(count=100):
    with serving(0.03) as (url, _):
        sets = jaxload.split_rows(None, sequences(url(data.tokens(TOKENS))), [1 / count] * count)
        mixed, start = (
            jaxload.mix([jaxload.map_batches(each, np.copy) for each in sets], [1] * count),
            time.perf_counter(),
        )
        with jaxload.step_iter(KEY, mixed, 64) as batches:
            next(batches)
            seconds = time.perf_counter() - start
    yield f"First batch of a mix of {count} sets, each with its own function, at 30 ms a request", f"{seconds:.2f} s"


def streams():
    def lines(files, rows):
        def write(to):
            for index in range(files):
                (to / f"{index:04}.txt").write_text(f"{'word ' * 200}\n" * rows)

        return sorted(prepared(f"lines-{files}-{rows}", write).glob("*.txt"))

    def by_hand(urls):
        with fsspec.open_files(urls, "rt") as files:
            for _ in itertools.batched(itertools.chain.from_iterable(files), 64):
                pass

    def ours(urls):
        drain(jaxload.stream_iter(None, urls, 64, shuffle=False))

    for name, paths in ("100 files of 100 kB", lines(100, 100)), ("a file of 200 MB", lines(1, 200_000)):
        with serving(0.03) as (url, _):
            urls, size = list(map(url, paths)), sum(path.stat().st_size for path in paths)
            times = timed({"ours": lambda _, urls=urls: ours(urls), "theirs": lambda _, urls=urls: by_hand(urls)})
        rates = [figure(size / seconds / 1e6) for seconds in times.values()]
        yield (
            f"Streaming the lines of {name}, at 30 ms a request",
            "{} MB/s; a loop over fsspec's files, {}".format(*rates),
        )


async def _session(**_):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def hub(commit="0" * 40):
    (file,) = data.parquet(10**6).iterdir()

    def write(to):
        (to / commit).mkdir(exist_ok=True)
        (to / commit / "train.parquet").write_bytes(file.read_bytes())

    with servers.serving(prepared("hub", write), servers.Hub) as server:
        server.head, options = commit, {"endpoint": server.url, "token": False}
        source = jaxload.from_parquet("hf://datasets/user/set/*.parquet", index=fresh_index(), storage_options=options)
        drain(jaxload.epoch_iter(KEY, source, 1024, epoch=0))
        calls = sum(path.startswith("/api/") for _, path in server.requests)
    yield "Parquet through `hf://`", f"{server.sent.total() / file.stat().st_size:.2f}× its size, {calls} API calls"


PARTS = token_share, parquet_share, latency, many_sets, streams, hub
