"""What a part of a cache was made from, so that it is built again when that changes, and only then."""

import contextlib
import functools
import hashlib
import inspect
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxload._arrays import as_numpy, raw
from jaxload._process import process_wide
from jaxload._source.computed import Code
from jaxload._source.reader import Reader
from jaxload._storage.files import File, for_each_file

_PLAIN = (str, bytes, int, float, complex, range, type(None), np.generic)
_DEEPEST = 8  # steps from a function to what it refers to
_LARGEST_NAMED_FILE = 2**27  # bytes that are worth hashing; of a larger file, only the size counts
_OURS = f"{Path(__file__).parent.parent}/"
_LIBRARIES = (_OURS, *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

_turns = process_wide(lambda: weakref.WeakKeyDictionary[File, threading.Lock]())


def digest(*values: Any) -> str:
    """A hash of plain values, arrays and containers of them, which is the same in every process."""
    hasher = hashlib.sha256()
    _feed(hasher, values)
    return hasher.hexdigest()[:32]


def _feed(hasher: Any, value: Any) -> None:
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    elif hasattr(value, "__array__") and not isinstance(value, np.generic):
        array = as_numpy(value)
        hasher.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype.kind not in "OT":
            step = max(1, 2**24 // max(1, array[:1].nbytes)) if array.ndim else 1
            for start in range(0, len(array := np.atleast_1d(array)) * bool(array.size), step):
                hasher.update(raw(array[start : start + step]))
            return
        value = array.ravel().tolist()
    if isinstance(value, list | tuple) and not all(issubclass(kind, _PLAIN) for kind in set(map(type, value))):
        hasher.update(b"[%d" % len(value))
        for item in value:
            _feed(hasher, item)
    else:
        hasher.update(ascii(value).encode())


class Fingerprint:
    """Of some rows of a source.

    Attributes:
        stamp: Stays the same while the inputs are untouched. It takes no more than their listing.
        surroundings: Changes with whatever else users' code refers to, which may or may not bear on the rows.
        opaque: Whether some input is a user's object, which only a read can check.
    """

    def __init__(self, values: str, files: list[File], inputs: list["Fingerprint"], around: str, opaque: bool) -> None:
        self._values, self._files, self._inputs = values, files, inputs
        self._content: str | None = None
        self.opaque: bool = opaque or any(each.opaque for each in inputs)
        self.surroundings: str = digest(around, sorted({each.surroundings for each in inputs}))
        stamps = [_content_of(file) if file.version is None else (file.path, file.version) for file in files]
        self.stamp: str = digest(values, stamps, [each.stamp for each in inputs])

    def content(self) -> str:
        """Stays the same while the inputs' bytes do, wherever they are copied to. It reads every input file."""
        if self._content is None:
            self._content = digest(
                self._values, for_each_file(_content_of, self._files), [x.content() for x in self._inputs]
            )
        return self._content


def _content_of(file: File) -> str:
    """Several parts may come from one file, and only the first to ask reads it."""
    with _turns().setdefault(file, threading.Lock()):
        if "_digest" not in vars(file) or file.version is None:
            vars(file)["_digest"] = file.digest()
        return vars(file)["_digest"]


class Fingerprinter:
    """Makes the fingerprints of one cache's parts. A `version` stands in for all users' code."""

    def __init__(self, version: Any) -> None:
        self._version = version
        self._known: dict[Any, Fingerprint] = {}

    def of_rows(self, reader: Reader, start: int, stop: int) -> Fingerprint:
        if (key := (reader, start, stop)) not in self._known:
            inputs = []
            for source, first, last in reader.inputs(start, stop):
                scattered = last - first > max(len(source) // 2, 64 * (stop - start))  # then all parts can share one
                inputs.append(self.of_rows(source, *((0, len(source)) if scattered else (first, last))))
            self._known[key] = self.of_facts([stop - start, *reader.facts(start, stop)], inputs)
        return self._known[key]

    def of_facts(self, facts: Iterable[Any], inputs: list[Fingerprint]) -> Fingerprint:
        files: list[File] = []

        def apart(fact: Any) -> Any:
            if isinstance(fact, Code):
                inputs.append(self._of_code(fact))
            elif isinstance(fact, File):
                files.append(fact)
            else:
                return (
                    list(map(apart, fact))
                    if isinstance(fact, list | tuple) and fact and isinstance(fact[0], File)
                    else fact
                )
            return None

        return Fingerprint(digest(self._version, *map(apart, facts)), files, inputs, "", False)

    def _of_code(self, code: Code) -> Fingerprint:
        if self._version is not None:
            return Fingerprint("", [], [], "", False)
        if (key := id(code.code)) not in self._known:
            reach = _Reach()
            reach.visit(code.code, 0, as_input=True)
            sources = [self.of_rows(reader, 0, len(reader)) for reader in reach.readers]
            values = digest(_text(code.code), reach.arrays)
            self._known[key] = Fingerprint(values, [], sources, digest(reach.others), code.opaque)
        return self._known[key]


def _text(code: Any) -> Any:
    """A function's source text, with the numbers that are bound to its parameters. For an object, its class's."""
    if isinstance(code, functools.partial):
        return _text(code.func), _numbers([*enumerate(code.args), *code.keywords.items()])
    if isinstance(code, np.vectorize):
        return _text(code.pyfunc)
    named = code if inspect.isroutine(code) or inspect.isclass(code) else getattr(code, "__wrapped__", type(code))
    if _is_users(named):
        with contextlib.suppress(OSError, TypeError):
            by_place, by_name = (getattr(named, name, None) or {} for name in ("__defaults__", "__kwdefaults__"))
            numbers = _numbers([*enumerate(by_place), *by_name.items()])
            return (inspect.getsource(named), numbers) if numbers else inspect.getsource(named)
        if inspect.isclass(named):  # a notebook keeps the text of methods, and not of classes
            return named.__qualname__, [_text(each) for each in vars(named).values() if inspect.isfunction(each)]
    # A library's code is known by its name. Code that was typed at a prompt has no text, but its bytes are watched.
    return getattr(code, "__qualname__", None) or getattr(code, "__name__", None) or type(code).__qualname__


def _numbers(bound: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(name, value) for name, value in bound if isinstance(value, int | float | None)]


def _is_users(code: Any) -> bool:
    try:
        return not inspect.getfile(inspect.unwrap(code)).startswith(_LIBRARIES)
    except (TypeError, OSError, ValueError):
        return getattr(code, "__module__", None) == "__main__"


class _Reach:
    """What users' code refers to: arrays and sources, which count as inputs, and everything else."""

    def __init__(self) -> None:
        self.arrays: list[str] = []
        self.readers: list[Reader] = []
        self.others: list[Any] = []
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any, depth: int, as_input: bool) -> None:
        """Arrays in lists are not inputs: more often than not, code only collects them there."""
        if isinstance(value, _PLAIN):
            return self.others.append(value)
        if id(value) in self._seen or depth > _DEEPEST:
            return None
        self._seen[id(value)] = value
        if isinstance(value, Reader):
            return self.readers.append(value)
        try:
            if hasattr(type(value), "__array__") and hasattr(type(value), "shape"):
                return (self.arrays if as_input and value.shape else self.others).append(digest(value))
            parts = list(self._parts(value))
        except Exception:  # a lock or an open file says nothing of the rows
            return self.others.append(type(value).__name__)
        for part in parts:
            self.visit(part, depth + 1, as_input and not isinstance(value, list))
        return None

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, list | tuple | set | frozenset):
            return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.FunctionType) and _is_users(value):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            codes = list(_codes(value.__code__))
            named = _looked_up([name for code in codes for name in code.co_names], value.__globals__, cells)
            near = [*cells, *named, *(value.__defaults__ or ()), *(each for code in codes for each in code.co_consts)]
            return value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *named, *_named_files(near)
        if isinstance(value, type) and _is_users(value):
            return [each for kind in value.__mro__ for each in vars(kind).values() if inspect.isfunction(each)]
        if isinstance(value, type | types.ModuleType | types.FunctionType | np.ufunc) or inspect.isbuiltin(value):
            owner = getattr(value, "__self__", None)
            return value.__name__, None if inspect.ismodule(owner) else owner
        state = vars(value) if _is_users(type(value)) and hasattr(value, "__dict__") else value.__reduce_ex__(4)[1:3]
        return type(value), state


def _codes(code: types.CodeType) -> Iterable[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


def _looked_up(names: list[str], space: dict[str, Any], cells: list[Any]) -> list[Any]:
    """What `names` mean in `space`, and in the users' modules that are reached, as by `helpers.encode`."""
    found, seen = [*cells, *(space[name] for name in names if name in space)], set()
    for value in found:  # it grows meanwhile
        if inspect.ismodule(value) and value not in seen and _is_users(value):
            seen.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found[len(cells) :]


def _named_files(values: list[Any]) -> Iterable[Any]:
    """The contents of the local files that some of `values` name, such as a vocabulary that the code opens."""
    for path in dict.fromkeys(Path(value) for value in values if isinstance(value, str | Path)):
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                size = path.stat().st_size
                yield hashlib.sha256(path.read_bytes()).digest() if 0 < size <= _LARGEST_NAMED_FILE else size
