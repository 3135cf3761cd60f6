"""The choice between threads and none, on a clock that the tests move."""

import contextlib
import itertools
import threading
import time

import numpy as np
import pytest
from helpers import lists

import jaxload
from jaxload import _pace, _threads


@pytest.fixture
def run(monkeypatch):
    clock = {"wall": 1.0, "cpu": 0.0}
    monkeypatch.setattr(_pace, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(_pace, "process_time", lambda: clock["cpu"])

    def run(pace, turns, step, alone, threaded, load=1.0, single=None):
        """The share of turns on threads, where the consumer waits `alone` or `threaded` seconds after each step."""
        chosen = []
        for _ in range(turns):
            chosen.append(pace.threaded)
            asked, waited = clock["wall"] + step, ((pace.single and single) or threaded) if pace.threaded else alone
            clock.update(wall=asked + waited, cpu=clock["cpu"] + (step + waited) * load)
            pace.turn(asked, pace.threaded, 4 * pace.threaded)
        return sum(chosen) / turns

    return run


@pytest.mark.parametrize(
    ("work", "least", "most"),
    [
        pytest.param((1e-5, 5e-5, 1e-4), 0, 0, id="quick turns"),
        pytest.param((1e-5, 1e-3, 3e-3), 0, 0.03, id="work that holds the GIL"),
        pytest.param((1e-5, 1e-2, 5e-3, 2), 0.998, 0.998, id="work that scales has one trial"),
        pytest.param((1e-5, 5e-2, 1e-2, 0.1), 0.999, 0.999, id="slow storage has none"),
        pytest.param((5e-3, 4e-3, 1e-5), 0.999, 0.999, id="nor has work that hides behind the step"),
    ],
)
def test_threads_are_used_where_they_help(run, work, least, most):
    assert least <= run(_pace.Pace(), 1000, *work) <= most


@pytest.mark.parametrize(
    ("work", "least", "most"),
    [
        pytest.param((1e-5, 1e-3, 3e-3, 1.2), 4, 4, id="work that holds the GIL"),
        pytest.param((5e-3, 4e-3, 1e-5), 4, 4, id="work that hides behind the step"),
        pytest.param((1e-5, 2e-2, 2e-3, 10), 20, 40, id="work that keeps ten cores busy"),
        pytest.param((1e-5, 2e-2, 5e-3, 1), 8, 16, id="work that partly waits"),
        pytest.param((1e-5, 5e-2, 1e-2, 0.1), 256, 2**16, id="slow storage"),
    ],
)
def test_more_threads_follow_only_where_the_first_few_help(run, work, least, most):
    run(pace := _pace.Pace(), 100, *work)
    assert least <= pace.width <= most


def test_one_thread_hides_work_that_holds_the_gil(run):
    pace = _pace.Pace()
    assert run(pace, 1000, 1e-3, 3e-3, 6e-3, single=2e-3) > 0.98 and pace.single
    run(pace, 100, 1e-3, 5e-2, 1e-2, 0.1, single=5e-2)  # storage turns slow
    assert pace.threaded and not pace.single


def test_a_read_holds_off_only_behind_a_step_and_with_time_to_spare(run):
    run(pace := _pace.Pace(trial=False), 20, 1e-5, 0, 1e-3)
    assert pace.threaded and not pace.hiding and pace.delay(waited=0) == 0
    run(pace, 1, 5e-3, 0, 1e-3)  # one wait for the GIL is no step
    assert not pace.hiding
    run(pace, 50, 1e-3, 0, 1e-5)
    assert pace.step == pytest.approx(1e-3) and 0 < pace.delay(waited=0) < 2e-4 and pace.delay(waited=1e-3) == 0


def test_single_threads_work_one_at_a_time(monkeypatch):
    monkeypatch.setattr(_pace.Pace, "turn", lambda *_: None)
    pace, threads, busy = _pace.Pace(), _threads.Threads(3), threading.Lock()
    pace.threaded = pace.single = True

    def work(item):
        assert busy.acquire(blocking=False)
        time.sleep(1e-3)
        busy.release()
        return item

    results = threads.ahead(lambda item: threads.map(work, [item] * 3, slow=True), range(9), lambda: 4, pace)
    assert list(results) == [[item] * 3 for item in range(9)]


def test_the_choice_follows_a_change(run):
    pace = _pace.Pace()
    assert run(pace, 1000, 1e-5, 1e-3, 3e-3) < 0.03
    assert run(pace, 1000, 1e-5, 5e-2, 1e-2, 0.1) > 0.99  # storage turns slow
    assert run(pace, 1000, 1e-5, 1e-3, 3e-3) < 0.03


def test_switching_keeps_every_item_in_order(monkeypatch):
    choices = itertools.cycle([True] * 3 + [False] * 7)
    monkeypatch.setattr(_pace.Pace, "turn", lambda pace, *_: setattr(pace, "threaded", next(choices)))
    results = list(
        _threads.Threads(3).ahead(
            lambda item: (item, threading.current_thread().name), range(500), lambda: 4, _pace.Pace()
        )
    )
    assert [item for item, _ in results] == list(range(500))
    assert len({name for _, name in results[-20:]}) == 2


@pytest.mark.parametrize(("bad_item", "bad_work"), [(90, 200), (90, 89), (3, 200), (200, 0), (200, 200)])
def test_imap_holds_an_item_for_each_thread_and_raises_in_turn(monkeypatch, bad_item, bad_work):
    monkeypatch.setattr(_threads, "CORES", 5)
    held, results = set(), []

    def items():
        for item in range(100):
            held.add(item)
            yield item + 0 // (item - bad_item)

    def work(item):
        time.sleep(item % 3 * 1e-3)
        assert len(held) <= 5
        held.remove(item)
        return item if item != bad_work else {}[item]

    good, error = min((bad_item, ZeroDivisionError), (bad_work, KeyError), (100, None), key=lambda pair: pair[0])
    with _threads.Threads(5) as threads, pytest.raises(error) if error else contextlib.nullcontext():
        results.extend(threads.imap(work, items()))
    assert results == list(range(good))


def test_batches_are_the_same_when_readers_upload_them(key, monkeypatch):
    data = np.arange(300), np.ones((300, 3))
    batches = lambda: [lists(batch) for batch in jaxload.epoch_iter(key, data, 8, epoch=0, threads=2, prefetch=8)]  # noqa: E731
    monkeypatch.setattr(_pace.Pace, "hiding", False)
    expected = batches()
    monkeypatch.setattr(_pace.Pace, "hiding", True)
    assert batches() == expected


def test_a_dataset_that_takes_turns_gets_one_thread(key):
    class Slow(list):
        def __getitem__(self, row):
            callers.add(threading.current_thread())
            time.sleep(1e-3)
            return row

    callers = set()
    assert len(list(jaxload.epoch_iter(key, jaxload.from_rows(Slow(range(200))), 4, epoch=0))) == 50
    assert len(callers - {threading.current_thread()}) == 1
