"""A fast, exact data loader for JAX. A batch is a pure function of a key, the data, an epoch and a position."""

from jaxload._api.batches import Batches, Stats
from jaxload._api.compiled import batch_at, scan_epoch
from jaxload._api.datasets import mix, split_rows
from jaxload._api.iterators import epoch_iter, step_iter
from jaxload._api.pure import epoch_indices, gather, permutation, shuffle
from jaxload._api.streams import buffer_shuffle, split_shard, stream_iter
from jaxload._order.locality import BlockShuffle, LocalShuffle
from jaxload._order.weighted import Weighted
from jaxload._plan.buckets import Buckets
from jaxload._plan.cursor import Cursor
from jaxload._read.cache import cache
from jaxload._read.file_rows import from_files, from_npy_files
from jaxload._read.images import from_images
from jaxload._read.jsonl import from_jsonl
from jaxload._read.lines import from_lines
from jaxload._read.npy import from_npy, from_tokens
from jaxload._read.pack import pack
from jaxload._read.rows import from_rows
from jaxload._read.tables import from_arrow, from_parquet
from jaxload._read.views import concat, map_batches, subset, windows

__all__ = [
    "Batches",
    "BlockShuffle",
    "Buckets",
    "Cursor",
    "LocalShuffle",
    "Stats",
    "Weighted",
    "batch_at",
    "buffer_shuffle",
    "cache",
    "concat",
    "epoch_indices",
    "epoch_iter",
    "from_arrow",
    "from_files",
    "from_images",
    "from_jsonl",
    "from_lines",
    "from_npy",
    "from_npy_files",
    "from_parquet",
    "from_rows",
    "from_tokens",
    "gather",
    "map_batches",
    "mix",
    "pack",
    "permutation",
    "scan_epoch",
    "shuffle",
    "split_rows",
    "split_shard",
    "step_iter",
    "stream_iter",
    "subset",
    "windows",
]
