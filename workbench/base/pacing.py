"""Keeping recurring work, such as redrawing during a training loop, to a share of the time."""

import time
from collections import deque

_REMEMBERED = 3


class Pacer:
    """Rests in proportion to each turn's cost, but for over `patience` seconds only if the latest turns were all slow.

    One turn may be slow by chance: an import, the cycle collector, a busy machine. Its cost says nothing of the next.
    """

    def __init__(self, share: float, *, at_least: float = 0.0, patience: float = 3.0) -> None:
        self._share, self._at_least, self._patience = share, at_least, patience
        self._rests: deque[float] = deque(maxlen=_REMEMBERED)
        self.due = 0.0  # on the clock of `perf_counter`

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self.due

    def spent(self, seconds: float) -> None:
        """A turn has just ended, and took this long."""
        self._rests.append(rest := seconds / self._share)
        usual = min(self._rests) if len(self._rests) > 1 else 0.0
        self.due = time.perf_counter() + max(min(rest, self._patience), usual, self._at_least)

    def wake(self) -> None:
        self.due = 0.0
