"""Keeps a wrong trial value for an attribute such as `num_heads` from crashing the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def guarded_attention() -> AbstractContextManager[object]:
    """PyTorch 2.9's CPU attention divides by a count of heads unchecked, which is a fatal signal. 2.14 survives."""
    return _AttentionGuard() if torch.__version__ < "2.14" else nullcontext()


class _AttentionGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            parts = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            heads = [part.shape[1] for part in parts if part.ndim == 4 and not part.is_nested]
            if len(heads) == 3 and (not all(heads) or (kwargs.get("enable_gqa") and heads[0] % heads[1])):
                raise ValueError(f"attention has {heads[0]} query, {heads[1]} key and {heads[2]} value heads")
        return func(*args, **kwargs)
