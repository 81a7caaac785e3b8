"""A model in half precision, with float32 norms, that can go back to float32 without loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import BatchNorm
from workbench.model.journal import wrapping
from workbench.model.state.casts import CastInputs, CastOutput, half_dtype
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree
from workbench.tensors.chunks import require_values


class HalfModel:
    """Converts the model when it is made, and keeps the float32 values on the CPU until they are asked for."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        tree = Tree(model)
        root = tree.root.module
        if half_dtype(tree) is not None:
            raise WorkbenchError("The model is in mixed precision already. Call to_float32() on the first one.")
        for name, slot in tree.tensors.items():
            require_values(name, slot.tensor)
        wrapping.before_converting(model)
        self.model, self.dtype = model, dtype
        self._exact: Any = WeakIdKeyDictionary()
        norms = [module for module in root.modules() if kinds.is_norm(module)]
        in_norms = {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}
        for slot in tree.tensors.values():
            # Rotary frequencies are multiplied by positions in the thousands, so their users compute in float32.
            wanted = torch.float32 if id(slot.tensor) in in_norms or slot.key.endswith("inv_freq") else dtype
            if slot.tensor.is_floating_point() and slot.tensor.dtype != wanted:
                if wanted == dtype:
                    self.stash_float32(slot.tensor, slot.tensor.detach())
                _convert(slot.tensor, slot.tensor.detach().to(wanted))
        for norm in norms:
            if not isinstance(norm, BatchNorm):  # which takes mixed types on every device
                self._cast_around(norm, torch.float32, dtype)
        self._cast_around(root, dtype, torch.float32)
        wrapping.follow_conversion(model)

    def _cast_around(self, module: nn.Module, inside: torch.dtype, outside: torch.dtype) -> None:
        module.register_forward_pre_hook(CastInputs(inside), with_kwargs=True)
        module.register_forward_hook(CastOutput(outside))

    @staticmethod
    def reconcile(exact: Tensor, half: Tensor) -> None:
        """Where `half` is no longer the rounding of `exact`, something has written to it, and it wins."""
        values = half.detach()
        torch.where(exact.to(values.dtype) == values, exact, values, out=exact)

    def stash_float32(self, tensor: Tensor, exact: Tensor) -> None:
        self._exact[tensor] = exact.to("cpu", torch.float32)

    def pop_float32(self, tensor: Tensor) -> Tensor:
        """A tensor's values in float32, as exactly as they are known."""
        exact: Tensor | None = self._exact.pop(tensor, None)
        if exact is None or exact.shape != tensor.shape:
            return tensor.detach().float()
        exact = exact.to(tensor.device, copy=True)
        self.reconcile(exact, tensor)
        return exact

    def to_float32(self) -> None:
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.dtype == self.dtype:
                _convert(tensor, self.pop_float32(tensor))
        for module in self.model.modules():  # a block that was duplicated meanwhile has copies of the hooks
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, hook in hooks.items() if isinstance(hook, CastInputs | CastOutput)]:
                    del hooks[key]
                    module._forward_pre_hooks_with_kwargs.pop(key, None)
        wrapping.follow_conversion(self.model)


def _convert(tensor: Tensor, values: Tensor) -> None:
    tensor.grad = None
    tensor.data = values
