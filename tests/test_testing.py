import itertools
import time

import numpy as np
import pytest
from helpers import Recorder, ragged

import jaxload
from jaxload import testing

DATA = {"x": np.arange(20.0).reshape(10, 2) / 3, "words": ragged(["a", [1]] * 5)}


def test_every_row_once(key):
    testing.assert_every_row_once(jaxload.epoch_iter(key, DATA, (2, 2), epoch=0, last_batch="pad"), DATA, padded=True)
    batches = list(jaxload.epoch_iter(key, DATA, 4, epoch=0))
    testing.assert_every_row_once(batches, DATA)
    misaligned = [{**batch, "words": np.roll(batch["words"], 1)} for batch in batches]
    for broken, message in (
        (batches[1:], "4 are missing"),
        (batches + batches[2:], "hold 2 that"),
        (misaligned, "missing"),
    ):
        with pytest.raises(AssertionError, match=message):
            testing.assert_every_row_once(broken, DATA)


def test_resumes_exactly(key):
    counter = itertools.count()
    testing.assert_resumes_exactly(lambda resume: jaxload.step_iter(key, DATA, 4, num_steps=6, resume=resume))
    with pytest.raises(AssertionError, match="gives 6 batches, not 5"):
        testing.assert_resumes_exactly(lambda resume: jaxload.step_iter(key, DATA, 4, num_steps=6))
    with pytest.raises(AssertionError, match="step 1 differs"):
        testing.assert_resumes_exactly(
            lambda resume: jaxload.epoch_iter(
                key, DATA, 4, epoch=0, resume=resume, host_transform=lambda *_: next(counter)
            )
        )


class SharedCursor(jaxload.Source):
    thread_safe = True

    def __len__(self):
        return 50

    def take(self, ids):
        self.at = ids
        time.sleep(0.002)
        return self.at


def source_of(fn, n=50):
    return type("Broken", (Recorder,), {"__getitem__": lambda _, ids: fn(ids)})(n)


@pytest.mark.parametrize(
    "source",
    [
        source_of(lambda ids: ids[:1]),
        source_of(lambda ids: ids - ids.min()),
        source_of(lambda ids: np.zeros((len(ids), ids.max()))),
        source_of(lambda ids: ids.astype(np.min_scalar_type(ids.max())), 1000),
        source_of(np.arange(49).take),
        SharedCursor(),
    ],
    ids=["length", "depends on the batch", "shape", "dtype", "last row", "threads"],
)
def test_valid_source(source):
    testing.assert_valid_source(Recorder(50))
    with pytest.raises(AssertionError):
        testing.assert_valid_source(source)
