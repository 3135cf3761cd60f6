"""Values as JSON has them, in Arrow arrays that change none."""

import itertools
import json
import marshal
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxload._formats.arrow_types import ArrowType, is_python, pa, python_type
from jaxload._source.ragged import Ragged

_DEEPEST = 32


def infer(values: Sequence[Any], depth: int = 0) -> ArrowType:
    """The Arrow type that holds all of `values` exactly, or else `python_type()`."""
    kinds = set(map(type, values))
    present = [value for value in values if value is not None] if type(None) in kinds else values
    kinds.discard(type(None))
    if not kinds or kinds in ({bool}, {float}):
        return pa.bool_() if bool in kinds else pa.float64() if kinds else pa.null()
    if kinds == {int} and min(present) >= -(2**63) and max(present) < 2**63:
        return pa.int64()
    if kinds == {int, float} and all(type(x) is float or (abs(x) < 2**63 and int(np.float32(x)) == x) for x in present):
        return pa.float64()
    if kinds == {str} and all(map(_is_unicode, present)):
        return pa.string()
    if kinds == {list} and depth < _DEEPEST:
        inside = list(itertools.chain.from_iterable(present))
        if {str, dict}.isdisjoint(map(type, inside)) and not is_python(inner := infer(inside, depth + 1)):
            return pa.list_(inner)
    if kinds == {dict} and depth < _DEEPEST and len(present) == len(values):
        keys = present[0].keys()
        if keys and all(value.keys() == keys for value in present) and all(map(_is_unicode, keys)):
            return pa.struct((key, infer([value[key] for value in present], depth + 1)) for key in keys)
    return python_type()


def _is_unicode(text: str) -> bool:
    """JSON can hold half of an emoji, and UTF-8 cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def to_arrow(values: Sequence[Any], kind: ArrowType) -> Any:
    """`values` as an array of a type that is known to hold them. Bytes stand for a value that is marshalled."""
    if is_python(kind):
        stored = [value if value is None or type(value) is bytes else marshal.dumps(value) for value in values]
        # `pa.array` grows its buffer step by step, which takes five times as long.
        joined = Ragged.of_bytes("marshal", stored)
        valid, bounds = np.packbits(joined.shapes >= 0, bitorder="little"), np.append(joined.starts, len(joined.values))
        return pa.Array.from_buffers(kind, len(stored), list(map(pa.py_buffer, (valid, bounds, joined.values))))
    if pa.types.is_struct(kind):
        children = [to_arrow([value[field.name] for value in values], field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind))
    try:
        return pa.array(values, kind)
    except pa.ArrowInvalid:  # Arrow refuses integers from 2**53 as floats, even those that fit
        return pa.array(json.loads(json.dumps(values), parse_int=float), kind)
