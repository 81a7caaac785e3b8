"""Real SIGINTs, and the state of the process that one must not disturb."""

import random
import signal
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

MARKS = [
    pytest.mark.skipif(sys.platform == "win32", reason="has no interval timer"),
    # Python discards an interrupt that lands in a finalizer, and says so.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def process_state():
    return {
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "dispatch modes": len(_get_current_dispatch_mode_stack()),
        "function modes": len(torch.overrides._get_current_function_mode_stack()),
        "fast path": torch.backends.mha.get_fastpath_enabled(),
        "random state": hash((*torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tobytes())),
        "handler": signal.getsignal(signal.SIGINT),
    }


class Clock:
    """Interrupts after a share of the time that the operation took."""

    def __init__(self):
        self.length = 0

    def run(self, work, share=None):
        before, start = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)), time.monotonic()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0 if share is None else 1e-5 + share * self.length)
                work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, before)
        self.length = time.monotonic() - start
