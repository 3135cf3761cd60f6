"""The plan that a `shuffle=` argument calls for."""

from collections.abc import Callable
from typing import Any

from jaxload._order.keys import Key
from jaxload._order.run import Run
from jaxload._plan.bucket_plans import BucketEpoch, BucketSteps
from jaxload._plan.buckets import Buckets
from jaxload._plan.last_batch import Uneven
from jaxload._plan.layout import Shape
from jaxload._plan.plan import Plan
from jaxload._plan.positions import EpochPlan, StepPlan

MakeRun = Callable[[Key | None, Any], Run]  # from a key and a shuffle


def for_epoch(
    make_run: MakeRun,
    key: Key | None,
    shuffle: Any,
    shape: Shape,
    epoch: int,
    last_batch: str,
    uneven: Uneven,
    resume: Any,
) -> Plan:
    if isinstance(shuffle, Buckets):
        return BucketEpoch(make_run(key, key is not None), shape, epoch, last_batch, uneven, resume, shuffle)
    return EpochPlan(make_run(key, shuffle), shape, epoch, last_batch, uneven, resume)


def for_steps(
    make_run: MakeRun, key: Key | None, shuffle: Any, shapes: dict[int, Shape], steps: int | None, resume: Any
) -> Plan:
    if not isinstance(shuffle, Buckets):
        return StepPlan(make_run(key, shuffle), shapes, steps, resume)
    if type(run := make_run(key, key is not None)) is not Run:
        raise ValueError("A mix cannot be bucketed. Pack or pad its sets, or bucket their concat.")
    return BucketSteps(run, shapes, steps, resume, shuffle)
