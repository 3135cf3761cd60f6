"""What every source and view promises."""

import gzip
import json
import os
import pickle
import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import writers
from helpers import Recorder, flat, lists, order, python
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxload

N = 40
FILLER = np.random.default_rng(0).bytes(4000).hex()  # so that contents in a pickle would show


def sizes(batch):
    return np.array(list(map(len, batch)))


def odd(batch):
    return batch % 2 == 1


class Shelf(dict):
    def _repr_pretty_(self, printer, _):
        printer.text("every")


def sources(root):
    """One of each, over files of some 300 kB."""
    wide, texts = np.arange(N * 2000, dtype=np.int32).reshape(N, -1), [f"{row}{FILLER}" for row in range(N)]
    documents = [list(range(row % 7 * 500)) for row in range(N)]
    table = pa.table({"id": range(N), "text": texts, "tokens": documents})
    np.save(root / "x.npy", wide), np.savez_compressed(root / "x.npz", x=wide, f=np.asfortranarray(wide))
    (root / "x.txt").write_text("\n".join(texts))
    (root / "x.txt.gz").write_bytes(gzip.compress("\n".join(texts).encode()))
    (root / "x.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    table.drop_columns("tokens").to_pandas().to_csv(root / "x.csv", index=False)
    pq.write_table(table, root / "x.parquet", row_group_size=7)
    (root / "rows").mkdir(), (root / "images/a").mkdir(parents=True)
    for row in range(N):
        np.save(root / f"rows/{row:02}.npy", wide[row])
        Image.new("L", (9, 9 + row), row).save(root / f"images/a/{row:02}.png")
    blobs = [text.encode() for text in texts]
    jsonl, lines = jaxload.from_jsonl(root / "x.jsonl"), jaxload.from_lines(root / "x.txt")
    cached = jaxload.cache(jsonl, root / "cache")
    return {
        "npy": jaxload.from_npy(root / "x.npy"),
        "npz": jaxload.from_npy(root / "x.npz"),
        "memmap": jaxload.subset(np.load(root / "x.npy", mmap_mode="r")[::-1], slice(None)),
        "npy files": jaxload.from_npy_files(root / "rows"),
        "files": jaxload.from_files(root / "rows"),
        "files, read": jaxload.from_files(root / "rows", np.load),
        "images": jaxload.from_images(root / "images"),
        "lines": lines,
        "gzip lines": jaxload.from_lines(root / "x.txt.gz"),
        "jsonl": jsonl,
        "csv": jaxload.from_csv(root / "x.csv"),
        "parquet": jaxload.from_parquet(root / "x.parquet"),
        "column": jaxload.from_parquet(root / "x.parquet")["tokens"],
        "tar": jaxload.from_tar(writers.tar(root / "x.tar", [(f"{i}.a", blob) for i, blob in enumerate(blobs)])),
        "tfrecord": jaxload.from_tfrecord(writers.tfrecord(root / "x.tfrecord", blobs), parse=False),
        **(
            {"array_record": jaxload.from_array_record(writers.array_record(root / "x.array_record", blobs))}
            if writers.HAS_ARRAY_RECORD
            else {}
        ),
        "megatron": jaxload.from_megatron(writers.megatron(root / "m", [[each] for each in documents])),
        "windows": jaxload.windows(jaxload.from_tokens(root / "m.bin"), 5, 1000),
        "arrow": jaxload.from_arrow(pa.table({"x": range(N), "s": map(str, range(N))})),
        "rows": jaxload.from_rows([{"x": 0.5, "t": []}] + [{"x": i, "t": [i]} for i in range(N)], ragged=True),
        "cache": cached,
        "concat": jaxload.concat([jsonl, cached]),
        "subset": jaxload.subset(jsonl, [5, 3, 3, 9]),
        "split": jaxload.split_rows(jax.random.key(0), (lines, jnp.arange(N)), [0.5, 0.5])[1],
        "where": jaxload.where(jsonl["id"], odd),
        "map_batches": jaxload.map_batches(lines, sizes),
        "map_rows": jaxload.map_rows(lines, len),
        "pad": jaxload.pad(jsonl, {"tokens": 3000}),
        "pack": jaxload.pack(jsonl["tokens"], 3000),
        "concat_split": jaxload.concat_split(jsonl["tokens"], 999, overlap=1),
        "concat_split of a cache": jaxload.concat_split(cached["tokens"], 999),
    }


@pytest.fixture(scope="module")
def every(tmp_path_factory):
    """Each source, and its pickle from before any read."""
    made = sources(tmp_path_factory.mktemp("sources"))
    return Shelf({name: (source, pickle.dumps(source)) for name, source in made.items()})


def described(batch):
    rows = jax.tree.map(lambda leaf: [getattr(row, "dtype", None) for row in leaf], batch)
    return lists(batch), rows, jax.tree.map(lambda leaf: (leaf.dtype, leaf.shape), batch)


def in_a_fork(fn):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(fn(), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result


@pytest.mark.filterwarnings("ignore:.*fork")
@settings(max_examples=4)
@given(st.lists(st.lists(st.integers(0, 10**6), min_size=1, max_size=6), min_size=3, max_size=3))
def test_no_read_depends_on_earlier_reads_a_pickle_or_a_fork(every, asks):
    def read(source, ask, shuffled=False):
        ids = np.array(ask) % len(source)
        if shuffled:  # which copies chunks to temporary disk
            list(jaxload.epoch_iter(jax.random.key(0), jaxload.subset(source, ids), 2, epoch=0))
        return described(source[ids])

    untouched = {name: [read(pickle.loads(fresh), ask) for ask in asks[1:]] for name, (_, fresh) in every.items()}
    used = {name: pickle.loads(fresh) for name, (_, fresh) in every.items()}
    for name, source in used.items():
        read(source, asks[0], shuffled=True)
        assert len(pickle.dumps(source)) < 20_000, name
    in_child = in_a_fork(lambda: {name: read(source, asks[1]) for name, source in used.items()})
    for name, source in used.items():
        assert [in_child[name], read(source, asks[2])] == untouched[name], name
        assert read(pickle.loads(pickle.dumps(source)), asks[1]) == read(every[name][0], asks[1]) == in_child[name], (
            name
        )


def test_spec_origin_paths_and_repr(every):
    for name, (source, _) in every.items():
        assert isinstance(source, jaxload.Source) and f"of {len(source)} rows: {source.spec}" in repr(source)
        for leaf, column in zip(jax.tree.leaves(source.spec), jax.tree.leaves(source[-2:]), strict=True):
            row = column[1] if leaf.ragged else column
            assert row.dtype == leaf.dtype and (
                row.ndim == len(leaf.shape) if leaf.ragged else row.shape[1:] == leaf.shape
            )
        in_files = any(path in source.origin(3) for path in source.paths) or "x.jsonl, line" in source.origin(3)
        assert in_files != (name in ("arrow", "rows", "memmap")), name
    origins = {
        name: source.origin(1).replace(os.path.dirname(every["npy"][0].paths[0]), "")
        for name, (source, _) in every.items()
    }
    assert origins["subset"] == origins["where"] == "/x.jsonl, line 4" and origins["csv"] == "/x.csv, line 3"
    assert origins["windows"] == "/m.bin, token 1000 to /m.bin, token 1004"
    assert origins["concat_split of a cache"] == origins["concat_split"] == "/x.jsonl, line 3 to /x.jsonl, line 4"
    assert origins["pack"].count("line") == every["pack"][0][1]["segment_ids"].max()


def test_workers_and_bad_rows_serve_every_source(key, every):
    for name, (source, _) in every.items():
        batches = jaxload.epoch_iter(key, source, 16, epoch=0, workers=1, max_bad_rows=1)
        assert lists(flat(batches)[0]) == lists(source[order(key, len(source))]), name


def test_a_column_reads_no_other(tmp_path):
    other = Recorder(4)
    data = jaxload.concat([jaxload.subset({"a": range(4), "b": other}, [3, 2, 1])] * 2)
    assert jaxload.windows(data, 2)["a"][:].tolist() == [[3, 2], [1, 3], [2, 1]] and not other.asked
    with pytest.raises(KeyError, match=r"no column 'c'.*\['a', 'b'\]"):
        data["c"]


class Watched(jaxload.Source):
    """Notes how many calls are under way at once, in all its instances."""

    lock, now, most = threading.Lock(), 0, 0

    def __init__(self, thread_safe=False, seconds=0.002):
        self.thread_safe, self.seconds, self.sizes = thread_safe, seconds, []
        Watched.most = 0

    def __len__(self):
        return 400

    def take(self, rows):
        with Watched.lock:
            Watched.now += 1
            Watched.most = max(Watched.most, Watched.now)
        self.sizes.append(np.size(rows))
        time.sleep(self.seconds) if self.seconds else None
        with Watched.lock:
            Watched.now -= 1
        return rows

    def origin(self, row):
        return f"shelf {row}"


class Duck:
    def __init__(self):
        self.take = Watched().take

    def __len__(self):
        return 40

    def __getitem__(self, rows):
        return self.take(rows)


@pytest.mark.parametrize("make", [Watched, Duck, lambda: jaxload.from_rows(Duck())])
def test_users_objects_are_called_by_one_thread_at_a_time(key, tmp_path, make):
    list(zip(*(jaxload.epoch_iter(key, (make(), make()), 10, epoch=0) for _ in range(2))))
    jaxload.cache(make(), tmp_path)
    assert Watched.most == 1
    list(jaxload.epoch_iter(key, make(), 2, epoch=0, threads=3))
    assert 1 < Watched.most <= 3


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_threads_bound_all_calls_of_users_functions(key, threads):
    import fsspec

    fsspec.filesystem("memory").pipe({f"/many/{index:02}": b"" for index in range(40)})
    call = Watched().take
    data = jaxload.map_batches(jaxload.from_files("memory://many/", lambda path: call(1)), call)
    list(jaxload.epoch_iter(key, data, 8, epoch=0, threads=threads, host_transform=lambda _, x: call(x)))
    assert Watched.most == max(1, threads)


def test_a_thread_safe_subclass_is_as_good_as_a_built_in_source(key):
    source = Watched(thread_safe=True, seconds=0)
    assert flat(jaxload.step_iter(key, source, 4, num_steps=300))[:400].tolist() == order(key, 400).tolist()
    assert max(source.sizes) > 4  # several batches in one call
    list(jaxload.epoch_iter(key, Watched(thread_safe=True), 4, epoch=0))
    assert Watched.most > 1
    with pytest.raises(ZeroDivisionError, match="shelf 7"):
        jaxload.map_rows(jaxload.subset(source, [0, 7]), lambda x: 1 / int(7 - x))[:]


def test_a_users_object_may_run_an_iterator_of_its_own(key):
    class Outer(Recorder):
        def __getitem__(self, ids):
            return flat(jaxload.epoch_iter(None, jaxload.subset(Duck(), ids), 1, shuffle=False, threads=1))

    assert flat(jaxload.epoch_iter(key, Outer(8), 4, epoch=0)).tolist() == order(key, 8).tolist()


@pytest.mark.parametrize("fault", [ValueError, FileNotFoundError])
@pytest.mark.parametrize("first", [1, 30])
def test_a_run_works_where_row_0_cannot_be_read(key, fault, first):
    def read(row):
        if row < first:
            raise fault(2, "not here")
        return {"x": row}

    data, options = (
        jaxload.concat([jaxload.map_rows(range(60), read)]),
        {"shuffle": jaxload.LocalShuffle(2), "shard": (1, 2)},
    )
    batches = jaxload.epoch_iter(
        key, data, 4, epoch=0, host_transform=lambda _, x: x, transform=lambda _, x: x, **options
    )
    assert sorted(flat(batches)["x"].tolist()) == list(range(30, 60))


def test_mypy_catches_a_misspelt_argument(tmp_path):
    (tmp_path / "user.py").write_text(
        "import jax, jaxload\n"
        "source: jaxload.Source = jaxload.map_rows(jaxload.from_npy('x.npy'), abs)\n"
        "batches = jaxload.epoch_iter(jax.random.key(0), source, 4, epoch=0, last_batch='drop')\n"
        "jaxload.step_iter(None, jaxload.mix([source], [1]), {0: 4}, shuffle='indexed', resume=batches.cursor)\n"
        "jaxload.epoch_iter(None, source, 4, last_batch='dorp')\n"
    )
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n[mypy-jaxload.*]\nfollow_imports = silent\n")
    (tmp_path / "jaxload").symlink_to(jaxload.__path__[0])
    errors = python(
        "import mypy.api; print(mypy.api.run(['--no-site-packages', '--ignore-missing-imports', 'user.py'])[0])",
        cwd=tmp_path,
    )
    assert "user.py:5" in errors.stdout and "dorp" in errors.stdout and "Found 1 error" in errors.stdout, errors.stdout
