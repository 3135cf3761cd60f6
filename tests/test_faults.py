import gc
import os
import signal
import sys
import threading
import time
import tracemalloc

import jax
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Recorder, flat, order, python, threads_left

import jaxload


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, SystemExit, GeneratorExit])
def test_an_error_comes_in_its_turn_and_never_ends_an_epoch(threads, kind):
    raised = kind("row 7")

    def fail(ids):
        if 7 in ids:
            raise raised

    batches = jaxload.epoch_iter(None, Recorder(100, fail), 4, shuffle=False, threads=threads)
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError if kind is StopIteration else kind) as error:
        next(batches)
    assert raised in (error.value, error.value.__cause__)
    with pytest.raises(RuntimeError, match="resume=batches.cursor"):
        next(batches)
    assert batches.cursor[:2] == (0, 4) and not threads_left()


def test_stop_iteration_from_a_transform_is_an_error():
    def stop(*_):
        raise StopIteration

    for options, error in ({"transform": stop}, StopIteration), ({"host_transform": stop}, RuntimeError):
        with pytest.raises(error):  # `transform` is traced at the call, where no loop can take that for the end
            list(jaxload.epoch_iter(None, Recorder(8), 4, shuffle=False, **options))


def resources():
    assert not threads_left()
    return psutil.Process().num_fds(), len(jax.live_arrays())


def test_abandoned_iterators_leave_nothing(key, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((5000, 8), np.float32))

    def abandon(times):
        for epoch in range(times):
            for data in jaxload.from_npy(tmp_path), Recorder(5000):
                jaxload.epoch_iter(key, data, 4, epoch=epoch)
                for _ in jaxload.epoch_iter(key, data, 4, epoch=epoch):
                    break

    abandon(1)
    before = resources()
    gc.disable()
    try:
        abandon(200)
        running = sum(thread.name == "jaxload" for thread in threading.enumerate())
    finally:
        gc.enable()
    after = resources()
    assert running < 20 and after[0] <= before[0] and after[1] <= before[1]


def test_memory_is_flat_over_many_batches(key):
    batches = jaxload.step_iter(key, range(1000), 4)
    tracemalloc.start()
    sizes = []
    for _ in range(3):
        for _ in range(20_000):
            next(batches)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[0] < 2**20


@pytest.mark.parametrize(("prefetch", "most"), [(0, 0), (1, 1), (3, 3), (None, 2)])
def test_reading_ahead_is_bounded(monkeypatch, prefetch, most):
    monkeypatch.setattr("jaxload._engine.read_ahead.PREFETCH_BYTES", 64)
    monkeypatch.setattr("jaxload._engine.read_ahead.GROUP_BYTES", 32)
    source = Recorder(4000)

    def read():
        return sum(len(ids) == 4 for ids in source.asked)  # not the reads of row 0, for the spec

    with jaxload.epoch_iter(None, source, 4, shuffle=False, prefetch=prefetch, threads=4) as batches:
        next(batches)
        for _ in range(1000):
            time.sleep(0.01 * (read() <= most))
        time.sleep(0.2)
        assert read() == 1 + most


@pytest.mark.parametrize("threads", [None, 0, 2])
def test_large_objects_are_read_ahead_in_bounded_memory(key, threads):
    table = jaxload.from_arrow(pa.table({"file": [bytes(2**18)] * 600, "label": range(600)}))
    tracemalloc.start()
    labels = [batch["label"] for batch in jaxload.epoch_iter(key, table, 4, epoch=0, threads=threads)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 2**20  # of 150 MiB
    np.testing.assert_array_equal(flat(labels), order(key, 600))


def test_several_iterators_over_one_source(key, tmp_path):
    pq.write_table(pa.table({"x": range(5000), "s": map(str, range(5000))}), tmp_path / "t.parquet", row_group_size=50)
    source, shuffles = jaxload.from_parquet(tmp_path), [True, False, jaxload.BlockShuffle(50, 3), "indexed"]
    steps = zip(*(jaxload.epoch_iter(key, source, 10, epoch=0, shuffle=shuffle, prefetch=6) for shuffle in shuffles))
    for rows, shuffle in zip(flat(steps), shuffles):
        assert rows["x"].tolist() == rows["s"].astype(int).tolist() == order(key, 5000, 0, shuffle).tolist()


def overwrite(path):
    time.sleep(0.02)  # a file's clock is coarse
    with open(path, "r+b") as file:
        file.write(b"x")


@pytest.mark.parametrize("change", [os.remove, lambda path: os.truncate(path, 10), overwrite])
@pytest.mark.parametrize("kind", ["npy", "memmap", "tokens", "lines", "parquet"])
def test_a_file_that_changes_mid_epoch_serves_no_wrong_row(tmp_path, kind, change):
    path = tmp_path / "changing.npy"
    np.save(path, np.arange(5000, dtype=np.int32))
    if kind == "lines":
        path.write_text("line\n" * 5000)
    if kind == "parquet":
        pq.write_table(pa.table({"x": range(5000)}), path, row_group_size=10)
    special = {
        "memmap": lambda path: np.load(path, mmap_mode="r"),
        "tokens": lambda path: jaxload.from_tokens(path, "i4"),
    }
    source = (special.get(kind) or getattr(jaxload, f"from_{kind}"))(path)
    batches = jaxload.epoch_iter(None, source, 10, shuffle=False, prefetch=0)
    next(batches)
    change(path)
    with pytest.raises(OSError, match=r"changing\.npy"):
        next(batches)


def test_everything_works_without_fork(key, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "fork", None)
    source = jaxload.cache(jaxload.from_rows(list(range(50))), tmp_path)
    rows = flat(jaxload.epoch_iter(key, source, 4, epoch=0, host_transform=lambda _, x: x))
    np.testing.assert_array_equal(rows, order(key, 50))


STUCK = """
    import os, signal, sys, threading, time, jaxload
    def slow(ids):
        time.sleep(1000 if ids[0] else 0)
        return ids
    batches = jaxload.epoch_iter(None, jaxload.map_batches(range(99), slow), 4, shuffle=False)
    next(batches)
    if sys.argv[1] == "interrupt":
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        next(batches)
"""


def test_ctrl_c_while_a_source_hangs():
    result = python(STUCK, "interrupt")
    assert result.returncode == -signal.SIGINT and "KeyboardInterrupt" in result.stderr


def test_the_interpreter_exits_while_a_source_hangs():
    assert python(STUCK, "exit").returncode == 0


def test_hostile_sizes_are_refused_under_a_memory_cap(tmp_path):
    result = python(
        """
        import io, resource, sys, zipfile, numpy as np, psutil, jaxload, cv2
        from PIL import Image
        folder = sys.argv[1]
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**11,)})
        open(folder + "/a.npy", "wb").write(header.getvalue())
        with zipfile.ZipFile(folder + "/a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", header.getvalue())
        Image.new("1", (13_000, 13_000)).save(folder + "/a.png")
        cap = psutil.Process().memory_info().vms + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for read in (
            lambda: jaxload.from_npy(folder + "/a.npy"),
            lambda: jaxload.from_npy(folder + "/a.npz"),
            lambda: jaxload.from_npy_files(folder),
            lambda: jaxload.from_images(folder + "/..")[0],
        ):
            try:
                read()
            except ValueError as error:
                print("refused", "/a." in str(error))
        """,
        (tmp_path / "class").mkdir() or tmp_path / "class",
    )
    assert result.stdout.split() == ["refused", "True"] * 4, result.stderr


def test_importing_starts_nothing_and_needs_only_jax():
    result = python(
        """
        import sys, threading, jax
        before = set(sys.modules)
        import jaxload
        jax.config.update("jax_num_cpu_devices", 3)  # which fails once a back end has started
        added = {name.split(".")[0] for name in set(sys.modules) - before} - {*sys.stdlib_module_names, "numpy"}
        print(*added, threading.active_count())
        sys.modules["pyarrow"] = None
        jaxload.from_arrow(type("Table", (), {"__arrow_c_stream__": None})())
        """
    )
    assert result.stdout.split() == ["jaxload", "1"] and "jaxload[arrow]" in result.stderr


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_work_shows_a_bar_on_a_terminal_and_lines_in_a_log(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    jaxload.where(range(10), lambda x: x > 0)
    assert not capsys.readouterr().err
    monkeypatch.setattr("jaxload._progress._BAR_SECONDS", 0)
    monkeypatch.setattr("jaxload._progress._LOG_SECONDS", 0)
    jaxload.cache(range(10), tmp_path)
    shown = capsys.readouterr().err
    assert "Caching [" in shown and "100%" in shown and ("\r" in shown, "\n" in shown) == (terminal, not terminal)


def test_spans_reach_the_profiler(key, tmp_path):
    with jax.profiler.trace(tmp_path):
        list(jaxload.epoch_iter(key, Recorder(20), 4, epoch=0))
    trace = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    assert all(f"jaxload.{span}".encode() in trace for span in ("plan", "read", "wait", "place"))


def test_ctrl_c_while_a_thread_starts(monkeypatch):
    def interrupted(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        next(jaxload.epoch_iter(None, range(9), 1, shuffle=False, threads=2))
    assert not threads_left()
