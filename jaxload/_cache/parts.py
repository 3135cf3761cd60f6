"""Making one part of a cache. This may run on another machine."""

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxload._arrays import Tree, leaf_names, spans
from jaxload._cache.encoding import LeafWriter, encode, name_for, tree_to_json
from jaxload._cache.fingerprints import Fingerprint, digest
from jaxload._cache.layout import Folder, Record, file_sizes, is_record
from jaxload._hints import Hints
from jaxload._source.batches import CALL_ROWS, rows_at_once
from jaxload._source.data import as_reader
from jaxload._source.ragged import Ragged
from jaxload._source.reader import Reader
from jaxload._threads import Threads

SAMPLE_ROWS = 16


class Task(NamedTuple):
    """One part: the `rows` of the data, or without them all that `prepare(path)` gives."""

    fingerprint: Fingerprint
    rows: range | None
    path: str | None = None
    name: str | None = None


class Assignment(NamedTuple):
    """A task to do. A `polite` builder leaves it to another that has begun it. `distrusted` records are no help."""

    task: Task
    polite: bool
    distrusted: frozenset[tuple[str, str]]
    width: int  # how many of its blocks to read at once


def trust_key(record: Record) -> tuple[str, str]:
    return record["name"], record["surroundings"]


def spread(rows: range, count: int) -> np.ndarray:
    return np.unique(np.linspace(rows.start, rows.stop - 1, min(count, len(rows))).astype(np.int64))


def encoded(batch: Tree, spec: Tree) -> list[np.ndarray | Ragged]:
    return list(map(encode, jax.tree.leaves(batch), jax.tree.leaves(spec), leaf_names(spec)))


def values_digest(batch: Tree, spec: Tree) -> str:
    """Equal for batches that a cache would store alike."""
    blocks = encoded(batch, spec)
    return digest(
        [[block.kind, block.values, block.shapes] if isinstance(block, Ragged) else block for block in blocks]
    )


class Builder:
    """Builds parts into `folder`, from `data` or from what `prepare` gives."""

    def __init__(self, folder: Folder, data: Reader | None, prepare: Callable[[str], Tree] | None, threads: int | None):
        self.folder, self.data, self.prepare, self._threads = folder, data, prepare, threads

    def source_of(self, task: Task) -> tuple[Reader, range]:
        if task.rows is not None and self.data is not None:
            return self.data, task.rows
        assert self.prepare and task.path
        source = as_reader(self.prepare(task.path))
        return source, range(len(source))

    def hints(self, threads: Threads) -> Hints:
        return Hints(threads, (self._threads or 0) < 2, CALL_ROWS, sweep=object())

    def __call__(self, job: Assignment, threads: Threads | None = None) -> tuple[Record | None, bool]:
        """The part's record, unless it was left to another builder; and whether it was built here."""
        if threads is None:  # in another library's executor, which has its own idea of how many things run at once
            with Threads(self._threads or 0) as own:
                return self(job, own)
        folder, fingerprint = self.folder, job.task.fingerprint
        if record := self._found(fingerprint.stamp, job):
            return record, False
        if job.polite:
            if folder.at.is_file(mark := f"{folder.path}/parts/{fingerprint.stamp}.begun"):
                return None, False
            with contextlib.suppress(OSError):  # a cache that is fresh need not be writable
                folder.at.write(mark, [])
        mine = {"stamp": fingerprint.stamp, "content": fingerprint.content(), "input": job.task.name}
        if record := self._found(fingerprint.content(), job):  # its inputs have only been touched or copied
            with contextlib.suppress(OSError):
                folder.write_json(f"parts/{fingerprint.stamp}.json", record | mine)
            return record | mine, False
        try:
            record = self._built(job, self.hints(threads)) | mine | {"surroundings": fingerprint.surroundings}
            for name in {record["content"], record["stamp"]}:  # this commits the part
                folder.write_json(f"parts/{name}.json", record)
        except Exception as error:
            if isinstance(error, FileNotFoundError) and ".partial" in str(error):
                return None, False  # a builder that has finished the cache has tidied up meanwhile
            what = job.task.name or f"rows {job.task.rows.start} to {job.task.rows.stop}"  # type: ignore[union-attr]
            error.add_note(f"The cache at {folder.name} was not finished: this was raised for {what}.")
            raise
        return record, True

    def _found(self, name: str, job: Assignment) -> Record | None:
        record = self.folder.read_json(f"parts/{name}.json")
        return record if is_record(record) and trust_key(record) not in job.distrusted else None

    def _built(self, job: Assignment, hints: Hints) -> Record:
        source, rows = self.source_of(job.task)
        if not rows and source.computes:
            return {"name": digest(), "rows": 0, "structure": None, "leaves": []}
        spec, some = source.spec, np.arange(rows.start, min(rows.stop, rows.start + SAMPLE_ROWS))
        sample = source.read(some, hints)
        if source.computes and values_digest(sample, spec) != values_digest(source.read(some, hints), spec):
            raise ValueError(
                "The data gives other values each time it is read, so a cache of it could never be checked. "
                "Cache the fixed part, and add randomness afterwards with transform or host_transform."
            )
        leaves, structure = jax.tree.flatten(spec)
        with contextlib.ExitStack() as stack:
            writers = [
                stack.enter_context(contextlib.closing(LeafWriter(*pair))) for pair in zip(leaf_names(spec), leaves)
            ]
            blocks, batches = (
                spans(rows.stop, rows_at_once(sample, source.computes), rows.start + len(some)),
                [encoded(sample, spec)],
            )
            while batches:
                for batch in batches:
                    for writer, block in zip(writers, batch):
                        writer.append(block)
                window = list(itertools.islice(blocks, job.width))
                batches = hints.threads.map(lambda ids: encoded(source.read(ids, hints), spec), window, slow=True)
            entries, files = zip(*(writer.finish() for writer in writers))
            record = {"rows": len(rows), "structure": structure_to_json(structure), "leaves": entries}
            contents = [file for each in files for file in each.values()]
            record["name"] = name_for(record, contents)
            for name, content in zip(file_sizes(record), contents):
                self.folder.at.write(f"{self.folder.path}/parts/{name}", content)
        return json.loads(json.dumps(record))

    def still_gives(self, parts: Sequence[tuple[Task, Record]], count: int) -> bool:
        """Whether about `count` rows of some parts come out now as they were stored."""
        for task, record in parts:
            source, rows = self.source_of(task)
            if len(rows) != record["rows"]:
                return False
            if not rows:
                continue
            ids, structure = spread(rows, -(-count // len(parts))), jax.tree.structure(source.spec)
            if structure_to_json(structure) != record["structure"]:
                return False
            stored = self.folder.reader([record], None, structure)
            if values_digest(stored.take(ids - rows.start), stored.spec) != values_digest(
                source.take(ids), source.spec
            ):
                return False
        return True


def structure_to_json(structure: Any) -> Any:
    return tree_to_json(structure.unflatten(range(structure.num_leaves)))
