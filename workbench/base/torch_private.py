"""PyTorch's private classes, functions and modules. No other file imports one.

Private attributes of its public classes, such as `Module._parameters`, are read in place. The test of this module lists
them all, and names any that a version of PyTorch no longer has.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from torch import _foreach_mul_ as foreach_mul_
from torch import ops
from torch._C import DispatchKey
from torch._C import _swap_tensor_impl as swap_tensor_impl
from torch._ops import OpOverload
from torch.fx.experimental import _config as shape_config
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.nn.modules.dropout import _DropoutNd as DropoutNd
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "BatchNorm",
    "ConvNd",
    "DispatchKey",
    "DropoutNd",
    "NormBase",
    "OpOverload",
    "TorchDispatchMode",
    "foreach_mul_",
    "is_dynamo_loaded",
    "pytree",
    "registered",
    "rolled_recurrence",
    "sizes_of_one_allowed",
    "swap_tensor_impl",
]
_T = TypeVar("_T")


def is_dynamo_loaded() -> bool:
    """If not, nothing is compiled, and the seconds that importing it takes can be saved."""
    return "torch._dynamo" in sys.modules


def registered(registry: Mapping[str, _T], key: str) -> _T | None:
    """An entry of a module's `_parameters`, `_buffers` or `_modules`. Those of TorchScript have no `get`."""
    return registry[key] if key in registry else None  # noqa: SIM401


def sizes_of_one_allowed() -> AbstractContextManager[object]:
    """Outside, torch.export assumes that no dynamic size in a model ever comes to one."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


@contextmanager
def rolled_recurrence() -> Iterator[None]:
    """Inside, torch.export traces an LSTM or a GRU as a loop, so that its length can vary. PyTorch 2.9 cannot."""
    try:
        from torch.export import _patches as patches
    except ImportError:
        yield
        return
    with ExitStack() as stack:
        for operator in (ops.aten.lstm.input, ops.aten.gru.input):  # each remembers how it was last traced
            operator._dispatch_cache.clear()
            stack.callback(operator._dispatch_cache.clear)
        stack.enter_context(patches.register_lstm_while_loop_decomposition())
        stack.enter_context(patches.register_gru_while_loop_decomposition())
        yield
