"""What the hooks on an optimizer's step have in common."""

from collections.abc import Callable

import torch


def uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile would otherwise trace the hook, NumPy calls and counters included, along with a compiled step."""
    return lambda *args: (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(*args)
