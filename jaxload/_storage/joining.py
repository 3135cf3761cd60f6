"""Turning many ranges of bytes into few requests."""

import numpy as np

_LONGEST = 2**25  # bytes, roughly; several requests at once are quicker than a longer one


def joined(which: np.ndarray, starts: np.ndarray, stops: np.ndarray, gap: int) -> tuple[np.ndarray, ...]:
    """Join the ranges of each file `which[i]` that lie within `gap` of each other.

    Returns:
        Each request's file, start and stop, in order; and for each range, the request that holds it.
    """
    apart = int(stops.max(initial=0)) + gap + 1  # lay the files out on one line
    order = np.argsort(which * apart + starts)
    which, starts, line = which[order], starts[order], which[order] * apart
    ends, begins = np.maximum.accumulate(line + stops[order]), np.ones(len(order), bool)
    begins[1:] = ((line + starts)[1:] > ends[:-1] + gap) | (np.diff(starts // _LONGEST) > 0)
    request = np.empty_like(order)
    request[order] = np.cumsum(begins) - 1
    return which[begins], starts[begins], (ends - line)[np.roll(begins, -1)], request
