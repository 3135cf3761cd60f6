"""What one host of many fetches, counted at the server, and what it keeps."""

import gc
import gzip

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers
from helpers import assert_serves, flat, python, ragged

import jaxload
from jaxload._storage import budget

HOSTS = 64
TOKENS = np.random.default_rng(0).integers(0, 50_000, (8192, 1024), np.uint16)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    for index, part in enumerate(np.split(TOKENS, 4)):
        part.tofile(root / f"{index}.bin")
        table = pa.table({"id": np.arange(len(part)) + index * len(part), "tokens": list(part)})
        pq.write_table(table, root / f"{index}.parquet", row_group_size=64, use_dictionary=False)
    jaxload.cache(ragged(np.array_split(TOKENS.ravel(), 10_000)), root / "cache")
    return root


@pytest.fixture
def server(root):
    with servers.serving(root) as server:
        yield server


def tokens(server):
    return jaxload.windows(jaxload.from_tokens(f"{server.url}/{{0..3}}.bin", np.uint16), 1024)


def cached(server):
    return jaxload.concat_split(jaxload.from_cache(f"{server.url}/cache"), 1024)["tokens"]


def kept():
    if budget._shared().kept_bytes or budget.disk_left() < budget.disk_budget():
        gc.collect()  # or an earlier test's source may go in the middle of this one
    return budget._shared().kept_bytes, budget.disk_budget() - budget.disk_left()


@pytest.mark.parametrize("make", [tokens, cached])
def test_a_host_fetches_only_its_rows_and_keeps_none(server, key, make):
    before, source = kept(), make(server)
    rows = flat(jaxload.epoch_iter(key, source, 512, epoch=0, shard=(0, HOSTS)))
    assert server.sent.total() < 1.25 * TOKENS.nbytes / HOSTS and kept() <= before
    np.testing.assert_array_equal(rows, flat(jaxload.epoch_iter(key, TOKENS, 512, epoch=0, shard=(0, HOSTS))))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_host_fetches_only_its_row_groups(server, root, key, mixed):
    source, shuffle = jaxload.from_parquet(f"{server.url}/{{0..3}}.parquet"), jaxload.BlockShuffle(64, 2, shards=HOSTS)
    server.sent.clear()  # the footers, which an index keeps
    data = jaxload.mix(
        {"far": source, "near": {"id": np.full(4096, -1), "tokens": TOKENS[:4096]}}, {"far": 1, "near": 1}
    )
    batches = jaxload.step_iter(
        key, data if mixed else source, 512, num_steps=16 << mixed, shuffle=shuffle, shard=(0, HOSTS)
    )
    batch = flat(batches)
    far = batch["id"] >= 0
    assert (
        len(set(batch["id"][far])) == len(TOKENS) // HOSTS and (batch["tokens"][far] == TOKENS[batch["id"][far]]).all()
    )
    assert server.sent.total() < 1.5 * sum(path.stat().st_size for path in root.glob("*.parquet")) / HOSTS


@pytest.mark.parametrize(
    ("shuffle", "fetches", "on_disk"),
    [(True, [1.1, 0, 0], True), (False, [1.01] * 3, False), (jaxload.BlockShuffle(512, 2), [1.3] * 3, False)],
)
@pytest.mark.parametrize("kind", ["tokens", "parquet"])
def test_one_host_fetches_data_of_many_budgets_about_once(
    server, root, monkeypatch, key, kind, shuffle, fetches, on_disk
):
    monkeypatch.setenv("JAXLOAD_MEMORY_BYTES", "1e6")
    monkeypatch.setattr("jaxload._storage.ranges.BLOCK_BYTES", 2**20)
    source = tokens(server) if kind == "tokens" else jaxload.from_parquet(f"{server.url}/{{0..3}}.parquet")["tokens"]
    size, disk = sum(path.stat().st_size for path in root.glob("*.bin" if kind == "tokens" else "*.parquet")), kept()[1]
    for epoch, most in enumerate(fetches[:2]):
        server.sent.clear()
        assert flat(jaxload.epoch_iter(key, source, 64, epoch=epoch, shuffle=shuffle, prefetch=5)).sum() == TOKENS.sum()
        assert server.sent.total() <= most * size
    assert (kept()[1] > disk) == on_disk and (on_disk or not shuffle or kept()[0] < TOKENS.nbytes / 2)


def test_a_shuffle_that_would_not_fit_is_refused_with_one_that_does(root, tmp_path, monkeypatch, key):
    monkeypatch.setenv("JAXLOAD_MEMORY_BYTES", "1e5")
    monkeypatch.setenv("JAXLOAD_DISK_BYTES", "1e5")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"0123456789\n" * 20_000))
    source = jaxload.from_parquet(root / "*.parquet")
    with pytest.raises(ValueError, match=r"BlockShuffle\(256, 4, shards=2\)"):
        jaxload.step_iter(key, jaxload.mix([jaxload.map_batches(source, len)], [1]), 8, shard=(0, 2))
    with pytest.raises(ValueError, match=r"BlockShuffle\(20000, 4\)"):
        jaxload.epoch_iter(key, jaxload.from_lines(tmp_path), 8, epoch=0)
    ids = flat(jaxload.epoch_iter(key, source, 512, epoch=0, shuffle=jaxload.BlockShuffle(256, 4)))["id"]
    assert sorted(ids.tolist()) == list(range(len(TOKENS)))


def test_caching_a_table_makes_no_other_copy(root, tmp_path):
    source, before = jaxload.from_parquet(root / "*.parquet"), kept()[1]
    assert len(jaxload.cache(source, tmp_path)) == len(TOKENS) and kept()[1] <= before


def test_hundreds_of_remote_sources_with_few_descriptors(tmp_path):
    for index in range(300):
        np.save(tmp_path / f"{index:03}.npy", np.full((2, 500), index))
    with servers.serving(tmp_path) as server:
        result = python(
            """
            import resource, sys, jax, jaxload, jaxload._storage.ranges as ranges
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            ranges._SMALL_BYTES, ranges._USES_FOR_A_COPY = 0, 1
            data = jaxload.concat([jaxload.from_npy(f"{sys.argv[1]}/{index:03}.npy") for index in range(300)])
            print(sum(int(batch[:, 0].sum()) for batch in jaxload.epoch_iter(jax.random.key(0), data, 50, epoch=0)))
            """,
            server.url,
        )
    assert result.stdout.split() == [str(299 * 300)], result.stderr


@pytest.mark.parametrize("n", [64, 1000, 1003])
def test_block_shuffle_deals_whole_blocks_to_its_shards(key, n):
    shuffle, dealt = jaxload.BlockShuffle(10, 3, shards=4), []
    for epoch in range(2):
        rows, mask = map(np.asarray, jaxload.epoch_indices(key, n, 8, epoch=epoch, shuffle=shuffle))
        assert sorted(rows[mask].tolist()) == list(range(n))
        dealt.append([set(rows[:, 2 * shard : 2 * shard + 2].ravel() // 10) for shard in range(4)])
        assert sum(map(len, dealt[-1])) <= -(-n // 10) + 3  # only a block at the edge of a share is split
        traced = jax.jit(lambda epoch: jaxload.epoch_indices(key, n, 8, epoch=epoch, shuffle=shuffle)[0])(epoch)
        np.testing.assert_array_equal(traced, rows)
    assert dealt[0] != dealt[1]


def test_only_the_chosen_columns_are_fetched_with_a_request_for_each_run(tmp_path):
    table = pa.table({f"x{index}": np.random.default_rng(index).random(5000) for index in range(8)})
    pq.write_table(table, path := tmp_path / "wide.parquet")
    with servers.serving(tmp_path) as server:
        source = jaxload.from_parquet(f"{server.url}/wide.parquet", names := ["x6", "x1", "x2", "x4"])
        server.sent.clear()
        server.requests.clear()
        np.testing.assert_equal(source[:], {name: table[name].to_numpy() for name in names})
        assert len(server.requests) == 3 and server.sent.total() < 0.51 * path.stat().st_size


def test_a_split_in_stored_order_takes_few_requests(tmp_path, key):
    np.save(tmp_path / "a.npy", rows := np.arange(20_000 * 64, dtype=np.float32).reshape(-1, 64))
    with servers.serving(tmp_path) as server:
        _, got = jaxload.split_rows(key, jaxload.from_npy(f"{server.url}/a.npy"), [0.9, 0.1])
        _, wanted = jaxload.split_rows(key, rows, [0.9, 0.1])
        server.requests.clear()
        assert_serves(got, wanted, 256, shuffle=False)
        assert len(server.requests) < 30


def test_workers_share_what_has_been_fetched(tmp_path):
    np.save(path := tmp_path / "a.npy", rows := np.arange(20_000 * 64, dtype=np.float32).reshape(-1, 64))
    with servers.serving(tmp_path) as server:
        source = jaxload.map_batches(jaxload.from_npy(f"{server.url}/a.npy"), np.negative)
        for _ in range(2):
            assert_serves(source, -rows, 256, workers=2)
        assert server.sent.total() < 1.2 * path.stat().st_size
        remote = jaxload.from_npy(f"{server.url}/a.npy")
        assert_serves(
            jaxload.map_rows(jaxload.subset(remote, [0]), lambda _: len(remote.paths)), np.ones(1, int), workers=1
        )


def test_a_source_inside_a_function_is_fetched_by_the_worker(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    with servers.serving(tmp_path) as server:
        table = jaxload.from_npy(f"{server.url}/a.npy")
        looked_up = jaxload.map_rows(range(5), lambda row: (table[row], repr(table).startswith("<Borrowed")))
        assert_serves(looked_up, (np.arange(5), np.zeros(5, bool)), workers=1)
