"""Finding out by trial whether threads speed a piece of work up.

They do not when its turns are quick, or when it holds the GIL: each handover then costs more than it overlaps.
Work that holds the GIL may still gain from a single thread, which overlaps the step and has no other to contest.
"""

from time import perf_counter, process_time

QUICK_TURN = 300e-6  # seconds; waking a thread and sharing the GIL with it costs about a third of this
_ROUND = 3e-3  # seconds, at least, for one measurement
_WARM_UP = 0.05  # seconds before quick batches get a trial, which would cost a shorter epoch more than it could gain
_STARVED = 1 / 3  # of the consumer's time, spent waiting
_IDLE, _BUSY, _PARALLEL = 0.3, 0.7, 1.3  # cores in use
_FIRST_WIDTH, _WIDEST = 4, 2**16
_HEADROOM = 3  # threads to allow for each that has proved its worth
_HUNGRY = 0.05  # of the consumer's time, spent waiting; from there on, more threads may help
_UNTRIED = 0.0  # a turn that nothing beats, so it gets a trial
_RISE = 1.25  # how much longer a step is believed to be than the one before
_BACKOFF = 15  # times the age of the work, before threads that lost are tried again


class Pace:
    """Measures turns, from one item to the next, in rounds with threads and without. No value depends on it.

    Without a `trial`, threads are always used.

    Attributes:
        threaded: Whether to use threads now.
        single: Whether they must work one at a time.
        width: How many are worth using. Dozens that all need the GIL would make the trial itself slow.
        step: The consumer's own seconds for a batch.
    """

    def __init__(self, trial: bool = True) -> None:
        self.trial, self.threaded, self.single = trial, not trial, False
        self.width = _FIRST_WIDTH if trial else _WIDEST
        self._began = perf_counter()
        self._with_threads = self._without = _UNTRIED  # the time for a batch, as last measured
        self._retry = self.step = 0.0
        self._handed: tuple[float, int] | None = None  # when the latest item came, and its batches
        self._new_round(self._began)

    def _new_round(self, now: float) -> None:
        self._start, self._cpu, self._waited = now, process_time(), 0.0
        self._turns = self._batches = 0

    def turn(self, asked: float, threaded: bool, pending: int, batches: int = 1) -> None:
        """An item of some `batches` that was `asked` for has come, from a thread or not."""
        now = perf_counter()
        if self._handed:
            step = (asked - self._handed[0]) / self._handed[1]
            self.step = min(step, _RISE * self.step or step)  # a long one may have been a wait for the GIL
        self._handed = now, batches
        self._turns += 1
        self._batches += batches
        self._waited += now - asked
        if threaded != self.threaded:  # the threads' last items count for neither
            self._new_round(now)
        elif (elapsed := now - self._start) > _ROUND:
            load = (process_time() - self._cpu) / elapsed
            self._widen(load)
            if self._turns > pending:
                if self.trial:
                    self._choose(now, load)
                self._new_round(now)

    def _widen(self, useful: float) -> None:
        self.width = min(_WIDEST, max(self.width, int(_HEADROOM * useful)))

    @property
    def hiding(self) -> bool:
        """Whether threads are at work behind a step that is long enough to hide them."""
        return self.threaded and self.step > QUICK_TURN

    def delay(self, waited: float) -> float:
        """How long a read should hold off, so that the consumer can start its step before it loses the GIL."""
        return min(self.step / 8, _ROUND) if self.hiding and waited < QUICK_TURN else 0.0

    def _choose(self, now: float, load: float) -> None:
        elapsed = now - self._start
        turn = elapsed / self._batches
        if self.threaded:
            self._with_threads = turn
            self._retry = self._retry if self.single else now + _BACKOFF * (now - self._began)
            if load < _IDLE:  # should the storage turn quick, that calls for a new trial
                self._without = _UNTRIED
            # Threads that hide behind a real step, or that mostly wait for storage, stay.
            hidden = self._waited < _STARVED * elapsed and self.step > QUICK_TURN
            waiting = load < _BUSY and elapsed / self._turns > QUICK_TURN
            self.threaded = hidden or waiting or turn < self._without
            hungry = (hidden or waiting) and self._waited > _HUNGRY * elapsed
            self._widen(self.width if hungry else self._without / turn)
            if self.single and self.threaded and not hidden and (waiting or now > self._retry):
                self.single = False  # many threads get another trial
        else:
            self._without = turn if self._start > self._began else _UNTRIED  # the first round may hold compilation
            slow = (elapsed / self._turns if now - self._began > _WARM_UP else turn) > QUICK_TURN
            due = turn > self._with_threads or now > self._retry
            self.threaded = slow and (due or (not self.single and load < _PARALLEL and self.step > QUICK_TURN))
            if self.threaded:  # if many threads have lost, one gets its trial
                self.single = not due or (self.single and now <= self._retry)
