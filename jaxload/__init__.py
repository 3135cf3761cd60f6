"""A fast, exact data loader for JAX. A batch is a pure function of a key, the data, an epoch and a position."""

from jaxload import image, typing
from jaxload._api.compiled import batch_at, scan_epoch
from jaxload._api.iterators import epoch_iter, step_iter
from jaxload._api.pure import epoch_indices, gather, permutation, shuffle
from jaxload._api.streams import buffer_shuffle, split_shard, stream_iter
from jaxload._cache.caches import cache, cache_files, from_cache
from jaxload._engine.batches import Batches, Stats
from jaxload._engine.loader import BadRow
from jaxload._formats.array_record import from_array_record
from jaxload._formats.arrow import from_arrow
from jaxload._formats.csv import from_csv
from jaxload._formats.datasets import from_rows
from jaxload._formats.files import from_files
from jaxload._formats.images import from_images
from jaxload._formats.jsonl import from_jsonl
from jaxload._formats.lines import from_lines
from jaxload._formats.megatron import from_megatron
from jaxload._formats.npy import from_npy
from jaxload._formats.npy_files import from_npy_files
from jaxload._formats.parquet import from_parquet
from jaxload._formats.tar import from_tar
from jaxload._formats.tfrecord import from_tfrecord
from jaxload._formats.tokens import from_tokens
from jaxload._order.locality import BlockShuffle, LocalShuffle
from jaxload._order.weighted import Weighted
from jaxload._plan.buckets import Buckets
from jaxload._plan.cursor import Cursor
from jaxload._source.source import Source
from jaxload._source.spec import LeafSpec
from jaxload._views.concat_split import concat_split
from jaxload._views.filtering import where
from jaxload._views.mapping import map_batches, map_rows
from jaxload._views.mixing import Mix, concat, mix
from jaxload._views.packing import pack
from jaxload._views.padding import pad
from jaxload._views.picking import split_rows, subset
from jaxload._views.windows import windows

__version__ = "0.2.0"

__all__ = [
    "BadRow",
    "Batches",
    "BlockShuffle",
    "Buckets",
    "Cursor",
    "LeafSpec",
    "LocalShuffle",
    "Mix",
    "Source",
    "Stats",
    "Weighted",
    "__version__",
    "batch_at",
    "buffer_shuffle",
    "cache",
    "cache_files",
    "concat",
    "concat_split",
    "epoch_indices",
    "epoch_iter",
    "from_array_record",
    "from_arrow",
    "from_cache",
    "from_csv",
    "from_files",
    "from_images",
    "from_jsonl",
    "from_lines",
    "from_megatron",
    "from_npy",
    "from_npy_files",
    "from_parquet",
    "from_rows",
    "from_tar",
    "from_tfrecord",
    "from_tokens",
    "gather",
    "image",
    "map_batches",
    "map_rows",
    "mix",
    "pack",
    "pad",
    "permutation",
    "scan_epoch",
    "shuffle",
    "split_rows",
    "split_shard",
    "step_iter",
    "stream_iter",
    "subset",
    "typing",
    "where",
    "windows",
]
