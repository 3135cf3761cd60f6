"""Plans whose row ids are bound for compiled code."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxload._arrays import Array
from jaxload._checks import config
from jaxload._order.keys import Key
from jaxload._order.orders import Tabled
from jaxload._plan.positions import EpochPlan, StepPlan, Stretch


def check_traceable(n: int) -> None:
    if n >= 2**30 and not config.jax_enable_x64:
        raise ValueError(f"Row ids for {n} rows overflow int32 on a device. Turn on jax_enable_x64, or use epoch_iter.")


def rows_and_keys(plan: StepPlan, step: Array, slots: np.ndarray) -> tuple[jax.Array, jax.Array | None]:
    run, per_lane = plan.run, plan.size // plan.lanes
    if isinstance(run.order, Tabled):
        raise ValueError(
            f"A traced batch_at would build a table of all {run.n} rows at every step. "
            'Pass shuffle="indexed", or use scan_epoch, which builds it once.'
        )
    lane, index = np.divmod(slots, per_lane)
    lengths = np.broadcast_to(plan.lane_lengths(lane), slots.shape)
    rows, keys = jnp.zeros(slots.shape, int), jnp.zeros((*slots.shape, 2), np.uint32)
    for length in np.unique(lengths).tolist():  # two at most
        high, low, offset = _divide(step, per_lane, length)
        later, within = divmod(offset + jnp.asarray(index), length)
        here = lengths == length
        positions = plan.position(jnp.asarray(lane), jnp.where(here, within, 0))
        if run.key is None:
            return positions, None

        # A step of 32 bits reaches epoch 2**32 only where a batch holds much of an epoch.
        high = None if _has_32_bits(step) and 2 * per_lane <= length else high

        def at_epoch(ahead: Array, high: Array = high, low: Array = low) -> Array:
            assert run.key is not None
            return run.key.at_epoch(low + ahead, None if high is None else high + (low + ahead < low).astype(np.uint32))

        epochs = 1 if length % per_lane == 0 else (per_lane + length - 2) // length + 1
        key = jax.vmap(at_epoch, out_axes=1)(jnp.arange(epochs, dtype=np.uint32))
        key = Key(key.data, key.impl, later) if epochs > 1 else Key(key.data[:, 0], key.impl)
        found = run.order.rows(run.order.prepare(key, run.n), positions, run.n)
        rows = jnp.where(here, found.astype(rows.dtype), rows)
        keys = jnp.where(here[..., None], key.examples(positions), keys)
    return rows, keys


def _has_32_bits(step: Array) -> bool:
    return not (isinstance(step, int) or config.jax_enable_x64)


def _divide(step: Array, size: int, length: int) -> tuple[Array, Array, Array]:
    """`divmod(step * size, length)` with no overflow: the quotient's high and low words, and the remainder."""
    if not _has_32_bits(step):
        epoch, offset = divmod((step if isinstance(step, int) else step.astype(np.int64)) * size, length)
        return jnp.asarray(epoch >> 32, np.uint32), jnp.asarray(epoch % 2**32, np.uint32), offset

    def add(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        wraps = (a[2] + b[2] >= length).astype(np.uint32)
        low = a[1] + b[1]
        carry = (low < a[1]) | (low + wraps < low)
        return a[0] + b[0] + carry.astype(np.uint32), low + wraps, a[2] + b[2] - wraps * length

    total = once = (jnp.uint32(0), *divmod(step.astype(np.uint32), length))
    for bit in bin(size)[3:]:  # long multiplication
        total = add(total, total)
        total = add(total, once) if bit == "1" else total
    return total[0], total[1], total[2].astype(np.int32)


def epoch_table(plan: EpochPlan, stretch: Stretch, slots: np.ndarray, with_keys: bool) -> tuple[Array, Array, Array]:
    """Rows, mask and example keys for every step of a stretch."""
    epoch, positions, mask = plan.locate(stretch, jnp.asarray(slots) if plan.run.on_device else slots)
    return plan.run.rows(epoch, positions), mask, plan.run.example_keys(epoch, positions) if with_keys else None
