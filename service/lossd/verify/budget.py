"""How long a search may go on."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lossd.limits import share_of_time_used
from lossd.verify.variants import Searchable

_SHARE_OF_TIME = 0.8  # of the job's deadline, after which the verdict is sent with what has been found
# Work is counted from shapes, so that a search ends alike on any machine. A plug-in or a user's function may take far
# longer than its shapes suggest, so there is a limit on processor time too, at a quarter of a core's usual speed.
_LEAST_WORK_PER_SECOND = 5e9


class Budget:
    def __init__(self, reference: Searchable, work: float) -> None:
        self.cut_short = False  # hypotheses that might have explained the numbers were left untried
        self._reference, self._settled = reference, False
        self._end, self._end_time = math.inf, math.inf
        self._limit(work)

    def allows_more(self, *, overdraft: float = 0) -> bool:
        in_time = time.thread_time() < self._end_time + overdraft / _LEAST_WORK_PER_SECOND
        if self._reference.work < self._end + overdraft and in_time and share_of_time_used() < _SHARE_OF_TIME:
            return True
        self.cut_short = self.cut_short or not self._settled
        return False

    def spend(self, work: float) -> None:
        """For work that the reference has not counted."""
        self._end -= work

    def settle(self, work: float) -> None:
        """A cause has been found. This much more goes to finding those that coincide with it."""
        self._settled = True
        self._limit(work)

    @contextmanager
    def aside(self, work: float) -> Iterator[None]:
        """A budget of its own, for a search that nobody can expect to be complete."""
        saved, work_before, time_before = dict(vars(self)), self._reference.work, time.thread_time()
        self._end, self._end_time = math.inf, math.inf
        self._limit(work)
        yield
        vars(self).update(saved)
        self._end += self._reference.work - work_before
        self._end_time += time.thread_time() - time_before

    def _limit(self, work: float) -> None:
        self._end = min(self._end, self._reference.work + work)
        self._end_time = min(self._end_time, time.thread_time() + 1 + work / _LEAST_WORK_PER_SECOND)
