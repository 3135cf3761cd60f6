"""Bringing a cache up to date. Any number of processes may do this at once, with no lock.

A part's files are named by their contents, and it is committed by a small record. The manifest only lists the records,
and is written last. So a killed build goes on, builders that race write the same things, and no reader sees half.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxload._cache.layout import VERSION, Record, file_sizes, is_record, is_untidy
from jaxload._cache.parts import SAMPLE_ROWS, Assignment, Builder, Task, spread, trust_key
from jaxload._progress import progress
from jaxload._threads import CORES, WAITING_THREADS, Threads, parallel
from jaxload._workers.pool import Workers

_CHECKED_ROWS, _CHECKED_PARTS = 1024, 4  # when something that users' code refers to has changed


class Means(NamedTuple):
    """What the parts are built on."""

    threads: int | None = None
    workers: int = 0
    executor: concurrent.futures.Executor | None = None


class Build:
    """One process's view of a cache: which of its tasks have a record that can be trusted."""

    def __init__(self, builder: Builder, tasks: Sequence[Task], means: Means) -> None:
        self._builder, self._folder, self._tasks, self._means = builder, builder.folder, tasks, means
        self._records: dict[int, Record] = {}
        self._checked: set[int] = set()
        self._distrusted: set[tuple[str, str]] = set()

    def run(self, manifest: dict[str, Any] | None, extra: dict[str, Any]) -> list[Record]:
        """The records of the finished cache. `extra` goes into its manifest."""
        listed = {record["stamp"]: record for record in (manifest or {}).get("parts", ())}
        self._records = {
            i: listed[stamp] for i, task in enumerate(self._tasks) if (stamp := task.fingerprint.stamp) in listed
        }
        built = False
        if self._missing():
            self._folder.refuse_foreign_files()
            with progress("Caching", len(self._tasks)) as advance:
                built = self._build_all(advance)
        records: list[Record] = [self._records[index] | {"input": task.name} for index, task in enumerate(self._tasks)]
        new = {"version": VERSION, "rows": sum(x["rows"] for x in records), **extra, "parts": records}
        if new != manifest or is_untidy(new, self._present):
            self._folder.reader(records)  # this raises if the parts do not fit together
            with contextlib.suppress(*[] if built else [OSError]):  # a cache that is fresh need not be writable
                self._folder.publish(new)
        return records

    def _build_all(self, advance: Callable[[float], None]) -> bool:
        """First this process's own share; then what nobody has begun; then whatever is still missing."""
        index, count = (jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else (0, 1)
        n, built, told = len(self._tasks), False, 0
        first, last = n * index // count, n * (index + 1) // count
        rounds = [range(first, last), [*reversed(range(first)), *reversed(range(last, n))]]
        while missing := self._missing():
            polite = bool(rounds)
            todo = [each for each in rounds.pop(0) if each in missing] if polite else sorted(missing)
            advance(n - len(missing) - told)
            told = n - len(missing) + len(todo)
            for task, (record, here) in zip(todo, self._do(todo, polite, advance)):
                if record:
                    self._records[task], built = record, built or here
                    self._checked |= {task} if here else set()
        return built

    def _do(self, todo: list[int], polite: bool, advance: Callable[[float], None]) -> list[tuple[Record | None, bool]]:
        threads, workers, executor = self._means
        count = workers or (CORES if threads is None else threads)
        width, distrusted = -(-max(1, count) // max(1, len(todo))), frozenset(self._distrusted)
        jobs = [Assignment(self._tasks[index], polite, distrusted, max(width, 2)) for index in todo]
        if executor is not None:
            futures = [executor.submit(self._builder, job) for job in jobs]
            try:
                for future in concurrent.futures.as_completed(futures):
                    future.result()
                    advance(1)
                return [future.result() for future in futures]
            finally:
                for future in futures:
                    future.cancel()
        code = self._builder.data if self._builder.prepare is None else self._builder.prepare
        pool = Workers(workers, self._builder, code, threads or 0) if workers and jobs else None
        own = readers = Threads(count)
        if threads is None and (data := self._builder.data) is not None and data.remote and not data.computes:
            readers = data.threads()  # more requests, but no more parts at once
        with own, readers, contextlib.closing(pool) if pool else contextlib.nullcontext():

            def do(job: Assignment) -> Any:
                result = pool.call(job) if pool else self._builder(job, readers)
                advance(1)
                return result

            return own.map(do, jobs, slow=True)

    def _missing(self) -> set[int]:
        """Take in what others have committed, drop what is damaged or stale, and say what is left to do."""
        present = self._present = self._folder.present()
        stamps = {i: f"{task.fingerprint.stamp}.json" for i, task in enumerate(self._tasks) if i not in self._records}
        committed = [index for index, name in stamps.items() if name in present]
        found = parallel(lambda index: self._folder.read_json(f"parts/{stamps[index]}"), committed, WAITING_THREADS)
        self._records |= {
            i: x for i, x in zip(committed, found) if is_record(x) and trust_key(x) not in self._distrusted
        }
        by_surroundings: dict[str, list[int]] = {}
        for index, record in list(self._records.items()):
            mine = self._tasks[index].fingerprint
            if not file_sizes(record).items() <= present.items():
                self._distrust([index])
            elif index not in self._checked and (mine.opaque or record["surroundings"] != mine.surroundings):
                by_surroundings.setdefault(record["surroundings"], []).append(index)
        for surroundings, indices in by_surroundings.items():
            changed = surroundings != self._tasks[indices[0]].fingerprint.surroundings
            parts, rows = (_CHECKED_PARTS, _CHECKED_ROWS) if changed else (SAMPLE_ROWS, SAMPLE_ROWS)
            some = [sorted(indices)[place] for place in spread(range(len(indices)), parts)]
            if not self._builder.still_gives([(self._tasks[index], self._records[index]) for index in some], rows):
                self._distrust(indices)
                continue
            self._checked.update(indices)
            for index in indices:
                self._records[index] = self._records[index] | {
                    "surroundings": self._tasks[index].fingerprint.surroundings
                }
        return set(range(len(self._tasks))) - self._records.keys()

    def _distrust(self, indices: list[int]) -> None:
        self._distrusted.update(trust_key(self._records.pop(index)) for index in indices)
        self._checked.difference_update(indices)
