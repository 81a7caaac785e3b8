"""Peak memory of this process, on Linux or on a GPU."""

import re
from collections.abc import Callable
from pathlib import Path

import torch


def watch_peak(device: str = "cpu") -> Callable[[], int]:
    """Resets the peak. The result gives the most bytes that were in use since, beyond those in use now."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    return lambda: _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])
