"""Arrow's types: sorting them into kinds, and finding one that holds the values of two."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxload._checks import on_first_use

pa, pc = on_first_use("pyarrow", "arrow"), on_first_use("pyarrow.compute", "arrow")

type Path = tuple[str | None, ...]  # field names, with None for a step into a list
type ArrowType = Any

EXACT_IN_FLOAT32 = 2**24  # every integer up to this


@functools.cache
def python_type() -> ArrowType:
    """Marks a column of JSON's values that no Arrow type holds exactly.

    Its arrays hold them as `marshal` writes them, which is several times quicker to write and read than JSON.
    """
    return pa.opaque(pa.large_binary(), "json", "jaxload")


def is_python(kind: ArrowType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind == python_type()


def name_of(path: Path) -> str:
    return ".".join(filter(None, path))


def plain_type(kind: ArrowType) -> ArrowType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "storage_type", kind)


def plain(array: Any) -> Any:
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        words = array.dictionary  # Arrow cannot take from string views
        words = words.cast(pa.large_string()) if pa.types.is_string_view(words.type) else plain(words)
        return words.take(array.indices)
    return array


def combined(column: Any) -> Any:
    if column.num_chunks == 1:
        return column.chunk(0)
    if column.num_chunks:
        return pa.concat_arrays(column.chunks)
    return pa.nulls(0, column.type.value_type if pa.types.is_dictionary(column.type) else column.type)


def is_list(kind: ArrowType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_number(kind: ArrowType) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_timestamp, types.is_date, types.is_duration
    return any(test(kind) for test in tests)


def holds_numbers(kind: ArrowType) -> bool:
    kind = plain_type(kind)
    return holds_numbers(kind.value_type) if is_list(kind) else is_number(kind)


def encoding(kind: ArrowType) -> str | None:
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return "bytes"
    return None


def rounds_as_float(array: Any) -> bool:
    """Whether an array of integers has one that a 32-bit float, as devices have them, would change."""
    values = (array.drop_null() if array.null_count else array).to_numpy()
    if not len(values) or max(int(values.max()), -int(values.min())) <= EXACT_IN_FLOAT32:
        return False
    with np.errstate(invalid="ignore"):
        return bool((values.astype(np.float32).astype(values.dtype) != values).any())


def merged(one: ArrowType, other: ArrowType, path: Path, clash: Callable[[Path, Any, Any], ArrowType]) -> ArrowType:
    """A type for the values of both. `clash` decides where they differ in kind, as integers and floats do."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if is_python(one) or is_python(other):
        return clash(path, one, other)
    if (axes := _axes(one)) != _axes(other):
        return clash(path, one, other)
    if axes:
        values = merged(one.value_type, other.value_type, (*path, None), clash)
        return pa.fixed_shape_tensor(values, one.shape, permutation=one.permutation)
    one, other = plain_type(one), plain_type(other)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and {f.name for f in one} == {f.name for f in other}:
        return pa.struct((f.name, merged(f.type, other.field(f.name).type, (*path, f.name), clash)) for f in one)
    if is_list(one) and is_list(other):
        return pa.large_list(merged(one.value_type, other.value_type, (*path, None), clash))
    if encoding(one) and encoding(one) == encoding(other):
        return pa.large_string() if encoding(one) == "text" else pa.large_binary()
    alike = pa.types.is_integer, pa.types.is_floating, pa.types.is_temporal, pa.types.is_decimal, pa.types.is_null
    if one == other or any(test(one) and test(other) for test in alike):
        try:
            return pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive")[
                0
            ].type
        except pa.ArrowException:
            pass
    return clash(path, one, other)


def _axes(kind: ArrowType) -> Any:
    """For a tensor that is more than the list which stores it, its shape and the order of its axes."""
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) > 1:
        return kind.shape, kind.permutation or list(range(len(kind.shape)))
    return None


def are_integer_and_float(one: ArrowType, other: ArrowType) -> bool:
    return any(pa.types.is_integer(a) and pa.types.is_floating(b) for a, b in ((one, other), (other, one)))


def types_of(schema: Any) -> dict[str, ArrowType]:
    return dict(zip(schema.names, schema.types))


def schema_to_text(schema: Any) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


@functools.lru_cache(maxsize=16)
def schema_from_text(text: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
