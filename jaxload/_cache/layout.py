"""A cache's folder, in layout 2: a manifest, and parts that are named by their contents."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import leaf_names
from jaxload._cache.encoding import dtype_from_json, tree_from_json
from jaxload._cache.fingerprints import digest
from jaxload._cache.readers import CachedArray, CachedRagged, Origins, npy_part
from jaxload._source.concat import joined
from jaxload._source.data import Data
from jaxload._source.reader import Reader
from jaxload._source.spec import OBJECTS, ragged_spec
from jaxload._source.stored import Part, StoredArray
from jaxload._storage.listing import Storage
from jaxload._storage.paths import PathLike, is_litter, normal, shown

VERSION = 2
MANIFEST = "jaxload-cache.json"
_PARTIAL = r"(\.[0-9a-f]{32}\.partial)?"
_OURS = re.compile(rf"(jaxload-cache\.json|parts|\d+\.(values|starts|shapes)\.npy){_PARTIAL}")
_OURS_IN_PARTS = re.compile(rf"[0-9a-f]{{32}}\.(json|begun|\d+\.(values|spans|firsts)\.npy){_PARTIAL}")

Record = dict[str, Any]  # all that is known of one part


def file_sizes(record: Record) -> dict[str, int]:
    """The size that each of a part's files must have."""
    leaves = enumerate(record["leaves"])
    return {f"{record['name']}.{i}.{what}.npy": size for i, leaf in leaves for what, size in leaf["sizes"].items()}


def _files_of(manifest: dict[str, Any]) -> set[str]:
    parts = manifest["parts"]
    return {name for each in parts for name in (*file_sizes(each), f"{each['stamp']}.json", f"{each['content']}.json")}


def _closing_mark(manifest: dict[str, Any]) -> str:
    return f"{digest([each['stamp'] for each in manifest['parts']])}.begun"


def is_untidy(manifest: dict[str, Any], present: Iterable[str]) -> bool:
    """Whether a killed builder of this very cache left files. Those of a newer build under way do not count."""
    kept = _files_of(manifest)
    own = {name.partition(".")[0] for name in (*kept, _closing_mark(manifest))}
    return any(name not in kept and name.partition(".")[0] in own for name in present)


class Folder:
    """The place of one cache, local or remote."""

    def __init__(self, path: PathLike, storage_options: dict[str, Any] | None) -> None:
        self.path, self.storage = normal(path).rstrip("/"), Storage(storage_options)
        self.name, self.at = shown(self.path), self.storage.at(self.path)

    def read_json(self, name: str) -> Any:
        """None if the file is absent or damaged."""
        try:
            return json.loads(self.at.read_all([f"{self.path}/{name}"])[0])
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def write_json(self, name: str, value: Any) -> None:
        self.at.write(f"{self.path}/{name}", [json.dumps(value).encode()])

    def manifest(self) -> dict[str, Any] | None:
        """None if there is none that can be understood."""
        manifest = self.read_json(MANIFEST)
        if not isinstance(manifest, dict) or type(version := manifest.get("version")) is not int:
            return None
        if version > VERSION:
            raise ValueError(f"{self.name} is a cache of version {version}. Upgrade jaxload, or use another path.")
        return manifest if version == 1 or all(map(is_record, manifest.get("parts") or [None])) else None

    def present(self) -> dict[str, int]:
        return self.at.sizes(f"{self.path}/parts")

    def refuse_foreign_files(self) -> None:
        """A build removes what it does not need, so it must be sure that a build wrote it."""
        names = [self.path.rpartition("/")[2]] if self.at.is_file(self.path) else self.at.names(self.path)
        known = _OURS if MANIFEST in names else re.compile(rf"parts|jaxload-cache\.json{_PARTIAL}")
        foreign = [name for name in names if not is_litter(name) and not known.fullmatch(name)]
        foreign += [f"parts/{x}" for x in self.present() if not is_litter(x) and not _OURS_IN_PARTS.fullmatch(x)]
        if foreign:
            raise FileExistsError(
                f"{self.name} holds {foreign[0]}, which no cache wrote. Give the cache its own folder."
            )

    def publish(self, manifest: dict[str, Any]) -> None:
        """Make these parts the cache, and remove all others. A mark stands meanwhile, in case this is killed."""
        mark = _closing_mark(manifest)
        if self.manifest() != manifest:
            with contextlib.suppress(FileNotFoundError):  # another builder has published it, and tidied up
                self.at.write(f"{self.path}/parts/{mark}", [])
                self.write_json(MANIFEST, manifest)
        kept = _files_of(manifest) | {mark}
        stale = [f"parts/{name}" for name in self.present() if name not in kept and _OURS_IN_PARTS.fullmatch(name)]
        stale += [
            name for name in self.at.names(self.path) if name not in (MANIFEST, "parts") and _OURS.fullmatch(name)
        ]
        with contextlib.suppress(OSError):
            self.at.remove([f"{self.path}/{name}" for name in stale])
            self.at.remove([f"{self.path}/parts/{mark}"])

    def reader(self, records: Sequence[Record], source: Reader | None = None, structure: Any = None) -> Reader:
        """The rows of these parts. A pytree `structure` stands in for the stored one, which cannot hold classes."""
        filled = [each for each in records if each["rows"]] or [each for each in records if each["leaves"]][:1]
        if not filled:
            raise ValueError(
                f"The data of the cache {self.name} has no rows, so its leaves are unknown. Check its filter."
            )
        names = [each["input"] or self.name for each in filled]
        if odd := [name for name, each in zip(names, filled) if each["structure"] != filled[0]["structure"]]:
            raise ValueError(
                f"The data of {odd[0]} has other leaves than that of {names[0]}. Make prepare give the same."
            )
        origins = Origins(names, [each["rows"] for each in filled], source, bool(filled[0]["input"]))
        indices = tree_from_json(filled[0]["structure"])
        called = dict(zip(jax.tree.leaves(indices), leaf_names(indices)))
        leaves = [self._leaf(filled, index, called[index], origins) for index in range(len(called))]
        tree = jax.tree.map(leaves.__getitem__, indices)
        tree = tree if structure is None else structure.unflatten(leaves)
        return Data.of(tree)

    def _leaf(self, records: Sequence[Record], index: int, called: str, origins: Origins) -> Reader:
        """Parts that are alike make one reader, so that one request can serve them all."""

        def form(record: Record) -> Any:
            leaf = record["leaves"][index]
            return leaf["kind"] in ("dense", "array") and (leaf["kind"], leaf["dtype"], leaf["shape"])

        readers, names, first = list[Reader](), [], 0
        for _, run in itertools.groupby(records, form):
            readers.append(self._alike(alike := list(run), index, origins, first))
            names.append(f"{called} of " + (alike[0]["input"] or f"{self.name} from row {first}"))
            first += len(readers[-1])
        return joined(readers, names, lenient=True)

    def _alike(self, records: Sequence[Record], index: int, origins: Origins, first: int) -> Reader:
        leaves, counts = [record["leaves"][index] for record in records], [record["rows"] for record in records]
        kind, shape = leaves[0]["kind"], tuple(leaves[0]["shape"])
        dtype = leaves[0]["dtype"] and dtype_from_json(leaves[0]["dtype"])

        def parts(what: str, rows: Sequence[int], row_shape: Any, dtypes: Iterable[Any]) -> list[Part]:
            paths = (f"{self.path}/parts/{record['name']}.{index}.{what}.npy" for record in records)
            files = (self.at.fixed(path, leaf["sizes"][what]) for path, leaf in zip(paths, leaves))
            return [npy_part(file, count, row_shape, np.dtype(own)) for file, count, own in zip(files, rows, dtypes)]

        stored, lengths = (dtype_from_json(leaf["stored"]) for leaf in leaves), [leaf["values"] for leaf in leaves]
        if kind == "dense":
            return CachedArray(parts("values", lengths, shape, stored), shape, dtype, origins, first)
        columns, kinds = (2 + len(shape),), [leaf["kind"] for leaf in leaves]
        spans = StoredArray(parts("spans", counts, columns, itertools.repeat("<i8")), columns, np.dtype(np.int64))
        flat = "firsts" in leaves[0]["sizes"]
        firsts = parts("firsts", [-(-count // 8) for count in lengths], (), itertools.repeat("u1")) if flat else []
        spec = ragged_spec(dtype, shape) if kind == "array" else OBJECTS
        return CachedRagged(parts("values", lengths, (), stored), counts, kinds, spans, firsts, spec, origins, first)


def is_record(record: Any) -> bool:
    fields = {"name", "rows", "structure", "leaves", "input", "stamp", "content", "surroundings"}
    return isinstance(record, dict) and fields <= record.keys()
