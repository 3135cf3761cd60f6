import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import flat, lists, order, ragged
from jupyter_client.manager import start_new_kernel

import jaxload


def pid(*_):
    return os.getpid()


def test_workers_change_no_batch(key, tmp_path):
    h5py = pytest.importorskip("h5py")
    scale = np.arange(10**4)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        data = {
            "rows": jaxload.from_rows([{"t": [i] * (i % 5), "s": str(i)} for i in range(50)], ragged=True),
            "mapped": jaxload.map_batches(jnp.arange(50), lambda x: scale[x] * 2),
            "large": np.arange(50 * 5000).reshape(50, -1),
            "hdf5": file.create_dataset("x", data=np.arange(50)),
            "resident": jnp.arange(50),
        }

        def noisy(rng, row):
            return row["large"] + rng.integers(99) + row["hdf5"], row["rows"]["t"].sum(), row["rows"]["s"]

        for options in {}, {"host_transform": noisy}, {"prefetch": 0}:
            here, there = (jaxload.epoch_iter(key, data, 8, epoch=1, resume=8, workers=n, **options) for n in (0, 2))
            assert here.spec == there.spec and lists(flat(here)) == lists(flat(there))


def test_steps_mixes_buckets_and_streams(key, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(30))))
    texts, buckets = ragged([[1] * (i % 7) for i in range(30)], int), jaxload.Buckets(np.arange(30) % 7, [3, 6])
    for make in (
        lambda **more: jaxload.step_iter(key, jaxload.mix([range(9), range(50, 55)], [1, 2]), 4, num_steps=9, **more),
        lambda **more: jaxload.step_iter(key, texts, 4, num_steps=9, shuffle=buckets, **more),
        lambda **more: jaxload.stream_iter(key, tmp_path, 4, epoch=0, **more),
    ):
        here, there = (make(workers=n, host_transform=lambda rng, x: np.int64(x) * rng.integers(9)) for n in (0, 2))
        assert lists(list(here)) == lists(list(there))


def test_later_epochs_reuse_the_processes_and_see_the_data_as_it_was_at_the_call(key):
    table, seen = np.zeros(10**5, int), set()
    data = jaxload.map_rows(range(20), lambda row: (time.sleep(0.002) or table[row], os.getpid()))
    for epoch in range(3):
        table[:] = epoch
        batches = jaxload.epoch_iter(key, data, 2, epoch=epoch, workers=2)
        table[:] = -1
        values, pids = flat(batches)
        assert set(values) == {epoch}
        seen.update(pids.tolist())
    assert len(seen) == 2 and os.getpid() not in seen


def test_workers_share_large_arrays_and_see_no_accelerator(key):
    table = np.ones(2**27, np.uint8)

    def look(_):
        total, memory = table.sum(), psutil.Process().memory_info()
        return total, (memory.rss - memory.shared) // 2**20, os.environ["JAX_PLATFORMS"], os.getpid()

    def own_megabytes():
        batches = jaxload.epoch_iter(key, jaxload.map_rows(range(4), look), 1, epoch=0, workers=2)
        total, megabytes, platforms, pids = flat(batches)
        assert set(total) == {len(table)} and set(platforms) == {"cpu"} and len(set(pids)) == 2
        return megabytes[-1]

    with_table, table = own_megabytes(), table[:1].copy()
    assert with_table < own_megabytes() + 64  # of the table's 128


@pytest.mark.parametrize(("threads", "most"), [(None, 1), (2, 1), (6, 3)])
def test_the_threads_are_divided_among_the_workers(key, threads, most):
    running = []

    def wait(row):
        running.append(row)
        time.sleep(0.02)
        at_once = len(running)
        running.remove(row)
        return at_once

    batches = jaxload.epoch_iter(key, jaxload.map_rows(range(48), wait), 24, epoch=0, threads=threads, workers=2)
    assert flat(batches).max() == most


def test_a_pytorch_dataset(key):
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.Subset(
        torch.utils.data.TensorDataset(torch.arange(10**4), torch.ones(10**4, 3)), range(50)
    )
    rows, _ = flat(jaxload.epoch_iter(key, jaxload.from_rows(dataset), 8, epoch=0, workers=2))
    assert rows.tolist() == order(key, 50).tolist()


def test_a_pytorch_dataset_needs_no_from_rows(key):
    data = pytest.importorskip("torch").utils.data

    class Shares(data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return (row := np.arange(30.0).reshape(10, 3)[index]) / row.sum()

    source = jaxload.concat([data.Subset(Shares(), range(8))])
    np.testing.assert_allclose(flat(jaxload.epoch_iter(key, Shares(), 4, epoch=0)).sum(axis=1), 1, 1e-6)
    np.testing.assert_array_equal(next(iter(data.DataLoader(source, 8))), [Shares()[row] for row in range(8)])


def test_a_dataset_that_opens_its_file_at_first_use(key, tmp_path):
    class Lazy:
        file = None

        def __len__(self):
            return 9

        def __getitem__(self, row):
            self.file = self.file or open(tmp_path / "a", "rb")  # noqa: SIM115
            self.file.seek(row)
            return self.file.read(1)[0]

    (tmp_path / "a").write_bytes(bytes(range(9)))
    source = jaxload.from_rows(Lazy())
    for epoch in range(2):
        batches = jaxload.epoch_iter(key, source, 4, epoch=epoch, workers=2, transform=lambda _, x: x)
        assert batches.spec.shape == (4,) and flat(batches).tolist() == order(key, 9, epoch).tolist()


def test_code_that_cannot_be_pickled_is_named_at_the_call(key):
    lock = threading.Lock()

    def guarded(*_):
        return lock.locked()

    for data, transform in (range(4), guarded), (jaxload.concat([jaxload.map_rows(range(4), guarded)] * 2), pid):
        with pytest.raises(TypeError, match=r"pickle .*guarded.*_thread\.lock"):
            jaxload.epoch_iter(key, data, 2, epoch=0, workers=1, host_transform=transform)


def test_errors_come_in_their_turn_with_their_traceback():
    class Odd(KeyError):
        def __init__(self, a, b):
            super().__init__(a + b)

    def fail(row):
        if row == 9:
            raise Odd("no", "pe")
        return row

    batches = jaxload.epoch_iter(None, jaxload.map_rows(range(20), fail), 4, shuffle=False, workers=2)
    with pytest.raises(LookupError, match=r"(?s)nope.*row 9.*in fail"):
        list(batches)
    assert batches.stats.batches == 2


def test_a_killed_worker_is_an_error_and_the_next_iterator_works():
    data = jaxload.map_rows(range(20), lambda row: os.kill(os.getpid(), signal.SIGKILL) if row == 19 else row)
    with pytest.raises(ChildProcessError, match="exit code -9"):
        list(jaxload.epoch_iter(None, data, 4, shuffle=False, workers=2, max_bad_rows=9))
    assert len(flat(jaxload.epoch_iter(None, range(20), 1, shuffle=False, workers=2, host_transform=pid))) == 20


UNGUARDED = """
    import time, jaxload, numpy as np
    print("The script runs once", flush=True)
    slow = lambda _, row: time.sleep(999 * (row > 3)) or np.zeros(10**6)
    for batch in jaxload.epoch_iter(None, range(99), 2, shuffle=False, workers=2, host_transform=slow):
        print(batch.shape, flush=True)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_parent_that_is_stopped_leaves_nothing(tmp_path, how):
    (tmp_path / "script.py").write_text(textwrap.dedent(UNGUARDED))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **options) as parent:
        assert [parent.stdout.readline() for _ in range(3)] == ["The script runs once\n", *["(2, 1000000)\n"] * 2]
        children = psutil.Process(parent.pid).children(recursive=True)
        (os.kill if how == signal.SIGKILL else os.killpg)(parent.pid, how)  # Ctrl-C reaches the whole group
        output, errors = parent.communicate(timeout=60)
    for _ in range(100):
        if not (left := [child for child in children if child.is_running() and child.status() != "zombie"]):
            break
        time.sleep(0.05)
    assert len(children) >= 2 and not left and not output
    assert errors.count("KeyboardInterrupt") == (how == signal.SIGINT)


def test_batches_larger_than_dev_shm(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    if not psutil.LINUX or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = """if True:
        import jaxload, numpy as np
        table = np.ones((4, 2**25), np.uint8)
        batches = jaxload.epoch_iter(None, jaxload.map_rows(range(4), lambda i: table[i]), 2, shuffle=False, workers=2)
        print(*(np.asarray(batch).sum() for batch in batches))"""
    result = subprocess.run([*mount, sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == [str(2**26)] * 2, result.stderr


def test_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    manager, client = start_new_kernel(cwd=tmp_path, startup_timeout=120)
    printed = []
    try:
        for cell in (
            "import jaxload, time\nclass Rows:\n    def __len__(self): return 4\n"
            "    def __getitem__(self, i): return i * k",
            *(
                f"k = {k}\nprint(next(jaxload.step_iter(None, jaxload.from_rows(Rows()), 4, shuffle=False, workers=1)))"
                for k in (1, 2)
            ),
            "jaxload.where(range(4), lambda x: time.sleep(0.6) or x > 0);",
        ):
            client.execute_interactive(
                cell, timeout=120, output_hook=lambda message: printed.append(message["content"])
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    text = "".join(each.get("text", "") + each.get("evalue", "") for each in printed)
    assert "[0 1 2 3]\n[0 2 4 6]\n" in text and "\rjaxload: Filtering [" in text
