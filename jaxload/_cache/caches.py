"""`cache`, `cache_files` and `from_cache`."""

import concurrent.futures
import json
from collections.abc import Callable
from typing import Any

import jax

from jaxload._arrays import Tree
from jaxload._cache import layout1
from jaxload._cache.building import Build, Means
from jaxload._cache.fingerprints import Fingerprinter
from jaxload._cache.layout import MANIFEST, Folder
from jaxload._cache.parts import SAMPLE_ROWS, Builder, Task
from jaxload._checks import checked_int
from jaxload._faults import StorageError
from jaxload._source.batches import size_in_bytes
from jaxload._source.computed import Code, codes_in
from jaxload._source.data import as_reader
from jaxload._source.reader import Reader
from jaxload._source.source import Source
from jaxload._storage.paths import PathLike, Paths, shown
from jaxload._threads import REMOTE_THREADS

PART_BYTES = 256 * 2**20
_COMPUTED_PARTS, _FEWEST_ROWS = 32, 1024  # computed rows come in more parts, so that a killed build loses less
_SMALL_FILE = 4 * 2**20  # bytes; a remote one mostly waits for replies, and many fit in memory


def _means(version: Any, threads: Any, workers: Any, executor: Any) -> Means:
    if not isinstance(version, str | int | None):
        raise TypeError(f"version must be a string or an integer, not {version!r:.80}.")
    if executor is not None and (workers or not hasattr(executor, "submit")):
        raise TypeError(f"executor must be a concurrent.futures.Executor, and excludes workers; not {executor!r:.80}.")
    return Means(
        None if threads is None else checked_int("threads", threads), checked_int("workers", workers), executor
    )


def cache(
    data: Tree,
    path: PathLike,
    *,
    version: str | int | None = None,
    threads: int | None = None,
    workers: int = 0,
    executor: concurrent.futures.Executor | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Compute `data` once into the folder or URL `path`, and read it from there.

    The parts whose inputs or functions have changed are built again. A killed build goes on where it stopped, and any
    number of processes may make this call at once and share the work.

    Examples:
        >>> squares = jaxload.cache(jaxload.map_batches(range(100), np.square), "squares")
        >>> squares[[9]]
        array([81])

    Args:
        data: What to compute.
        path: A folder of the cache's own.
        version: Stands in for the check of your functions: they count as changed only when this has.
        threads: How many threads build, in each process.
        workers: How many processes build, for code that holds the GIL.
        executor: Builds the parts in their place, such as Dask's `client.get_executor()`.
        storage_options: For the file system of `path`.
    """
    source, folder, means = as_reader(data), Folder(path, storage_options), _means(version, threads, workers, executor)
    manifest = folder.manifest()
    if manifest and manifest["version"] == 1:
        if (cached := layout1.open_if_fresh(folder, manifest, source)) is not None:
            return cached
        manifest = None
    # Fingerprints come first, since reading a row may change what users' code holds.
    fingerprinter, n = Fingerprinter(version), len(source)
    fingerprinter.of_facts(codes_in(source), [])
    each = (manifest or {}).get("rows_in_part") or _rows_in_part(source)
    parts = [range(start, min(start + each, n)) for start in range(0, max(1, n), each)]
    tasks = [Task(fingerprinter.of_rows(source, rows.start, rows.stop), rows) for rows in parts]
    records = Build(Builder(folder, source, None, threads), tasks, means).run(manifest, {"rows_in_part": each})
    has_classes = '"fields"' in json.dumps(records[0]["structure"])
    cached = folder.reader(records, source, jax.tree.structure(source.spec) if has_classes else None)
    cached.text_order = source.text_order
    return cached


def _rows_in_part(source: Reader) -> int:
    """A power of two, which follows from the data alone, so that every builder cuts it alike."""
    if not len(source):
        return _FEWEST_ROWS
    sample = source[:SAMPLE_ROWS]
    row_bytes = sum(map(size_in_bytes, jax.tree.leaves(sample))) // min(len(source), SAMPLE_ROWS)
    rows = max(1, min(2**24, PART_BYTES // max(1, row_bytes)))
    rows = min(rows, max(_FEWEST_ROWS, len(source) // _COMPUTED_PARTS)) if source.computes else rows
    return 1 << rows.bit_length() - 1


def cache_files(
    files: Paths,
    prepare: Callable[[str], Tree],
    path: PathLike,
    *,
    version: str | int | None = None,
    threads: int | None = None,
    workers: int = 0,
    executor: concurrent.futures.Executor | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Cache what `prepare(file)` gives for each file's path or URL, one file after another. Each file is a part.

    Only the builder of a part opens its file, so this suits corpora that no one machine could read. The other
    arguments are `cache`'s, and `storage_options` serves both `files` and `path`.

    Examples:
        >>> for name in "ab":
        ...     _ = pathlib.Path(f"{name}.txt").write_text(f"{name}\\n{name * 2}\\n")
        >>> jaxload.cache_files("*.txt", lambda file: jaxload.map_rows(jaxload.from_lines(file), len), "lengths")[:]
        array([1, 2, 1, 2])
    """
    folder, means = Folder(path, storage_options), _means(version, threads, workers, executor)
    if not callable(prepare):
        raise TypeError(f"prepare must be a function of a file's path, not {prepare!r:.80}.")
    code, fingerprinter = Code(prepare), Fingerprinter(version)
    listing = folder.storage.list(files)
    listing = listing._replace(paths=[each for each in listing.paths if not each.startswith(f"{folder.path}/")])
    inputs = folder.storage.data_files(listing)
    if means == Means() and all(file.remote and file.size <= _SMALL_FILE for file in inputs):
        means = means._replace(threads=REMOTE_THREADS)
    tasks = [
        Task(
            fingerprinter.of_facts([file.name[len(shown(listing.root)) :], file, code], []), None, file.path, file.name
        )
        for file in inputs
    ]
    manifest = folder.manifest()
    cached = folder.reader(Build(Builder(folder, None, prepare, threads), tasks, means).run(manifest, {}))
    cached.text_order = listing.text_order()
    return cached


def from_cache(path: PathLike, *, storage_options: dict[str, Any] | None = None) -> Source:
    """Open a finished cache as it is, without its inputs.

    Examples:
        >>> _ = jaxload.cache(range(5), "numbers")
        >>> jaxload.from_cache("numbers")[3]
        np.int64(3)
    """
    folder, before = Folder(path, storage_options), None
    while (manifest := folder.manifest()) is not None:
        try:
            return (
                layout1.open_whole(folder, manifest) if manifest["version"] == 1 else folder.reader(manifest["parts"])
            )
        except (FileNotFoundError, StorageError) as error:
            if manifest == before:
                error.add_note(f"The cache at {folder.name} is damaged. Call cache or cache_files to mend it.")
                raise
            before = manifest  # a build may have replaced it just now
    raise FileNotFoundError(
        f"{folder.name} has no readable {MANIFEST}. Build it, or finish it, with cache or cache_files."
    )
