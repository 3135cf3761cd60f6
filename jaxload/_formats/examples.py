"""`tf.train.Example` records as columns, through protobuf alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxload._arrays import Tree, groups, objects
from jaxload._checks import optional
from jaxload._faults import DamagedFile
from jaxload._formats.choices import Columns, checked_fill, chosen
from jaxload._hints import Hints
from jaxload._source.reader import Reader
from jaxload._source.spec import OBJECTS, LeafSpec, ragged_spec

_DTYPES = {"bytes_list": np.dtype(object), "float_list": np.dtype(np.float32), "int64_list": np.dtype(np.int64)}

_PROTOBUF = "descriptor_pb2", "descriptor_pool", "message_factory"


@functools.cache
def _parser(name: str) -> Callable[[bytes], Any]:
    """For a message that is built from its field numbers.

    `Example` has `feature_lists` only to notice a `SequenceExample`. `Merged` reads many examples laid end to end:
    protobuf merges their features' entries into one, which then has all the keys, and all the values still as bytes.
    """
    pb, pool, factory = (optional(f"google.protobuf.{module}", "tfrecord") for module in _PROTOBUF)
    field, file = pb.FieldDescriptorProto, pb.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(message: Any, name: str, number: int, kind: Any, repeated: bool = False, **more: Any) -> Any:
        typed = {"type": field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
        label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        message.field.add(name=name, number=number, label=label, **typed, **more)
        return message

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (kind, its) in enumerate(zip(_DTYPES, [field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64]), 1):
        add(file.message_type.add(name=kind), "value", 1, its, True)
        add(feature, kind, number, f".{kind}", oneof_index=0)
    features = add(file.message_type.add(name="Features"), "feature", 1, ".Features.FeatureEntry", True)
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    add(add(entry, "key", 1, field.TYPE_STRING), "value", 2, ".Feature")
    add(add(file.message_type.add(name="Example"), "features", 1, ".Features"), "feature_lists", 2, field.TYPE_BYTES)
    add(
        add(file.message_type.add(name="Entries"), "keys", 1, field.TYPE_STRING, True),
        "values",
        2,
        field.TYPE_BYTES,
        True,
    )
    add(file.message_type.add(name="MergedFeatures"), "entries", 1, ".Entries")
    add(file.message_type.add(name="Merged"), "features", 1, ".MergedFeatures")
    (descriptors := pool.DescriptorPool()).Add(file)
    return factory.GetMessageClass(descriptors.FindMessageTypeByName(name)).FromString


class FeatureSurvey:
    """What the records of one file hold. For each feature: its kinds, its lengths, and the first record without it."""

    def __init__(self, name: str) -> None:
        self._name, self._parse = name, _parser("Example")
        self._count = self._unread = 0  # records in all, and damaged ones before the first good one
        self.found: dict[str, dict[str, Any]] = {}

    def add(self, record: bytes) -> None:
        try:
            example = self._parse(record)
            if example.feature_lists or (record and not example.HasField("features")):
                raise ValueError
        except Exception:
            raise DamagedFile(
                f"{self._name}, record {self._count}, is no tf.train.Example. For its bytes, pass parse=False."
            ) from None
        features = example.features.feature
        for name in features:
            if (seen := self.found.get(name)) is None:
                seen = self.found[name] = {"kinds": [], "lengths": [], "leading": self._unread}
            kind = (feature := features[name]).WhichOneof("kind")
            length = len(getattr(feature, kind).value) if kind else 0
            if kind and kind not in seen["kinds"]:
                seen["kinds"].append(kind)
            if length not in seen["lengths"] and len(seen["lengths"]) < 2:
                seen["lengths"].append(length)
            seen["leading"] += seen["leading"] == self._count  # the records from the first on that have it
        self._count += 1

    def skip(self) -> None:
        """Pass over a damaged record, which says nothing of the columns."""
        for seen in self.found.values():
            seen["leading"] += seen["leading"] == self._count
        self._unread += self._unread == self._count
        self._count += 1


class _Feature(NamedTuple):
    """How a column is read. It is `single` if every record has one value, and `absent` fills any `gaps`."""

    kind: str
    spec: LeafSpec
    single: bool
    absent: Any
    gaps: bool

    def column(self, encoded: list[bytes]) -> np.ndarray:
        """From each row's `Feature` message. Where rows have one length, they are parsed all at once."""
        parse, kind = _parser("Feature"), self.kind
        if not self.single and (self.spec.ragged or kind == "bytes_list"):
            return self.from_lists([getattr(parse(each), kind).value for each in encoded])
        values = getattr(parse(b"".join(encoded)), kind).value
        if kind == "bytes_list":
            return objects(values[:])
        return np.array(values, self.spec.dtype).reshape(len(encoded), *self.spec.shape)

    def from_lists(self, found: list[Any]) -> np.ndarray:
        if self.single:
            return np.fromiter([each and each[0] for each in found], self.spec.dtype, len(found))
        if self.kind == "bytes_list":
            return objects([None if each is None else each[:] for each in found])
        rows = [np.array(each, self.spec.dtype) for each in found]
        return (
            objects(rows) if self.spec.ragged else np.array(rows, self.spec.dtype).reshape(len(rows), *self.spec.shape)
        )


class Examples(Reader):
    """Parses the bytes of `records` into a dict of `features`."""

    def __init__(self, records: Reader, features: dict[str, _Feature]) -> None:
        super().__init__(records)
        self._features = features
        self._numbers = {name: number for number, name in enumerate(features)}
        self.spec = {name: feature.spec for name, feature in features.items()}  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.sources[0])

    def read(self, rows: np.ndarray, hints: Hints) -> Tree:
        records, parse = self.sources[0].read(rows, hints).tolist(), _parser("Example")
        entries = _parser("Merged")(b"".join(records)).features.entries
        keys, values, numbers = entries.keys[:], objects(entries.values[:]), self._numbers
        places = dict(groups(np.fromiter(map(numbers.get, keys, itertools.repeat(-1)), np.int64, len(keys))))
        examples, batch = functools.cache(lambda: [parse(record).features.feature for record in records]), {}
        for name, feature in self._features.items():
            mine = values[places.get(numbers[name], [])] if len(keys) == len(values) and not feature.gaps else ()
            if len(mine) == len(records):  # just one in each
                batch[name] = feature.column(mine.tolist())  # type: ignore[union-attr]
            else:
                kind, absent = feature.kind, feature.absent
                batch[name] = feature.from_lists(
                    [getattr(x[name], kind).value if name in x else absent for x in examples()]
                )
        return batch

    def select(self, names: Sequence[str]) -> Reader:
        return Examples(self.sources[0], {name: self._features[name] for name in names})

    def facts(self, start: int, stop: int) -> Iterable[Any]:
        return [repr(self._features)]


def check_parsing(parse: bool, columns: Columns, fill: Mapping[str, Any] | None) -> None:
    if not parse and (columns is not None or fill):
        raise ValueError("columns and fill are for parsed records. Leave them out, or pass parse=True.")


def parsed(records: Any, surveys: Sequence[dict[str, Any]], columns: Columns, fill: Mapping[str, Any] | None) -> Reader:
    """`records`, an `InFiles`, as columns. `surveys` has each file's `FeatureSurvey.found`."""
    names = chosen(columns, sorted({name for survey in surveys for name in survey}), records.files[0].name)
    fill, features = checked_fill(fill, names), {}
    for name in names:
        seen = [survey.get(name, {"kinds": [], "lengths": [], "leading": 0}) for survey in surveys]
        kinds, lengths = ({each for found in seen for each in found[field]} for field in ("kinds", "lengths"))
        if len(kinds) > 1:
            raise ValueError(f"Feature {name!r} is both {' and '.join(sorted(kinds))}. Leave it out with columns=.")
        kind, absent = kinds.pop() if kinds else "bytes_list", None
        gaps = (
            start + found["leading"]
            for start, stop, found in zip(records.starts, records.starts[1:], seen)
            if start + found["leading"] < stop
        )
        if (gap := next(gaps, None)) is not None:
            if name in fill:
                absent = _filling(name, fill[name], _DTYPES[kind], lengths)
                lengths.add(len(absent))
            elif kind == "float_list" and lengths == {1}:
                absent = [np.nan]
            elif kind != "bytes_list":
                raise ValueError(
                    f"Column {name!r} has no value at {records.origin(gap)}, and an integer or list cannot be null. "
                    f"Pass fill={{{name!r}: ...}}, or leave the column out with columns=."
                )
        if kind == "bytes_list":
            spec = OBJECTS
        elif len(lengths) > 1:
            spec = ragged_spec(_DTYPES[kind])
        else:
            spec = LeafSpec(() if lengths == {1} else (*lengths,), _DTYPES[kind])
        features[name] = _Feature(kind, spec, lengths == {1}, absent, gap is not None)
    return Examples(records, features)


def _filling(name: str, value: Any, dtype: np.dtype, lengths: set[int]) -> list[Any]:
    """A list stands for itself. A scalar stands for one value, or among lists for an empty one."""
    values = list(value) if isinstance(value, list | tuple) else [value] * (lengths == {1})
    if dtype == np.int64 and not all(isinstance(each, int | np.integer) for each in values):
        raise ValueError(f"fill gives {value!r} for {name!r}, which holds integers. Give an integer.")
    return values
