"""Other loaders, set up in the same way for many workloads."""

import grain
import numpy as np
import torch
from nvidia import dali
from spdl.pipeline import PipelineBuilder


class Indexed(torch.utils.data.Dataset):
    def __init__(self, read, n):
        self.read, self.n = read, n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.read(index)


def with_torch(read, n, size, workers, batched=False):
    """With `batched`, `read` takes a batch's ids and nothing is collated."""
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    if batched:
        sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(n)), size, False)
        options |= {"sampler": sampler, "batch_size": None, "collate_fn": None if workers else lambda batch: batch}
    else:
        options |= {"batch_size": size, "shuffle": True}
    loader = torch.utils.data.DataLoader(Indexed(read, n), num_workers=workers, **options)
    return lambda _: loader


def with_grain(read, n, size, threads, batched=False):
    def epoch(number):
        ids = grain.MapDataset.range(n).shuffle(number)
        batches = ids.batch(size).map(read) if batched else ids.map(read).batch(size)
        return batches.to_iter_dataset(None if threads is None else grain.ReadOptions(threads, 2 * threads))

    return epoch


def with_grain_workers(read, n, size, workers):
    """One endless pipeline, so that no epoch pays for starting the workers. `size` must divide `n`."""
    batches = grain.MapDataset.range(n).shuffle(0).repeat().map(read).batch(size)
    options, running = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2), []

    def epoch(_):
        running[:] = running or [iter(batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options))]
        return (next(running[0]) for _ in range(n // size))

    return epoch


def with_spdl(read, n, size):
    def epoch(number):
        rows = PipelineBuilder().add_source(np.random.default_rng(number).permutation(n).tolist())
        batches = rows.pipe(read, concurrency=2).aggregate(size).pipe(lambda x: [np.stack(leaf) for leaf in zip(*x)])
        pipeline = batches.add_sink(2).build(num_threads=3)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def with_dali(graph, n, size, threads):
    pipeline = dali.pipeline_def(graph)(batch_size=size, num_threads=threads, device_id=None)
    pipeline.build()
    return lambda _: ([np.array(out.as_array()) for out in pipeline.run()] for _ in range(n // size))
