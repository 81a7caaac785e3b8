"""Trying a backward pass, with no gradient kept and a bound on the memory."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import is_large
from workbench.model.running.skipped_products import without_products
from workbench.model.running.training_mode import observing_training, storage_address
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded

ACTIVATION_BUDGET = 1 << 29  # bytes. Inputs that fit in memory for inference may not fit for training.


class _SavedTensors:
    """Autograd's hooks for what it saves. They turn off its own test for overwritten tensors, so that is made here."""

    def __init__(self, model: nn.Module) -> None:
        self.room, self._counted = ACTIVATION_BUDGET, {None, *map(storage_address, model.parameters())}

    def pack(self, tensor: Tensor) -> tuple[Tensor, int, str] | None:
        if (address := storage_address(tensor)) not in self._counted:
            self._counted.add(address)
            self.room -= tensor.untyped_storage().nbytes()
        maker = tensor.grad_fn.name().partition("Backward")[0] if tensor.grad_fn else ""
        return None if self.room < 0 else (tensor.detach(), tensor._version, maker)

    def unpack(self, saved: tuple[Tensor, int, str]) -> Tensor:
        tensor, version, maker = saved
        if tensor._version != version:
            what = f"the output of {maker}" if maker else "a tensor"
            raise RuntimeError(f"the model overwrites {what} in place, as `y += x` does, and the gradient needs it")
        return tensor


def run_backward(model: nn.Module, example: Example, *, training: bool) -> bool:
    """Raises what a training step would. False if nothing trains, or it cannot be tried within the budget."""
    parameters = list(model.parameters())
    trainable = [each for each in parameters if each.requires_grad]
    if not trainable or not all(has_values(each) and not is_sharded(each) for each in parameters):
        return False
    saved = _SavedTensors(model)
    with ExitStack() as stack:
        stack.enter_context(observing_training(model, gradients=True) if training else observing(model, gradients=True))
        try:
            with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
                outputs = [each for each in output_tensors(example.call(model)) if each.requires_grad]
            if saved.room < 0 or not outputs:
                return False
            for parameter in trainable:
                stack.callback(parameter.register_hook(_dropped).remove)
            if is_large(model):
                stack.enter_context(without_products())
            # Not `backward`, which would run the hooks of DDP and of an optimizer that steps in the backward pass.
            torch.autograd.grad([each.sum().abs() for each in outputs], trainable, allow_unused=True)
        except torch.OutOfMemoryError:
            return False
    return True


def _dropped(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None or gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)
