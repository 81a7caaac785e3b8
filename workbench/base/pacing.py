"""Keeping recurring work, such as redrawing during a training loop, to a share of the time."""

import time
from collections import deque

_REMEMBERED = 5
_LONGEST_FIRST_REST = 2.0  # seconds


class Pacer:
    """Rests in proportion to the cheapest of the latest turns.

    One turn may be slow by chance: an import, the cycle collector, a busy machine. Its cost says nothing of the next.
    """

    def __init__(self, share: float, *, at_least: float = 0.0) -> None:
        self._share, self._at_least = share, at_least
        self._costs: deque[float] = deque(maxlen=_REMEMBERED)
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def spent(self, seconds: float) -> None:
        """A turn has just ended, and took this long."""
        self._costs.append(seconds)
        rest = min(self._costs) / self._share
        rest = min(rest, _LONGEST_FIRST_REST) if len(self._costs) == 1 else rest
        self._due = time.perf_counter() + max(rest, self._at_least)

    def wake(self) -> None:
        self._due = 0.0
