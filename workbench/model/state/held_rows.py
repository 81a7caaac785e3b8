"""Frozen rows of a trainable tensor.

They are put back after each optimizer step, because weight decay and earlier momentum move rows whose gradient is zero.
"""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench.model.state.parameter_constraints import ParameterConstraint
from workbench.tensors.resizing import overlaid
from workbench.tensors.shards import local, local_part

_saved: "weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = weakref.WeakKeyDictionary()


class FrozenRows(ParameterConstraint[Tensor]):
    """A value has a flag for each row, which is True where it is frozen."""

    name = "rows"
    noun = "row freeze"
    when_stripped = "Every row of {owners} can now train."

    def fits(self, value: Tensor, owner: Tensor) -> bool:
        return value.shape == owner.shape[:1]

    def cut(self, value: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
        return value[kept[0]] if 0 in kept else value

    def grown(self, value: Tensor, shape: torch.Size) -> Tensor:
        return overlaid(value.new_zeros(shape[0]), value)

    def encode(self, value: Tensor) -> Tensor:
        return value

    def decode(self, stored: Tensor, owner: Tensor) -> Tensor | None:
        return stored.clone() if stored.dtype == torch.bool and self.fits(stored, owner) else None

    def installed(self, parameter: Tensor | None, value: Tensor) -> None:
        """Gradients are zeroed as they arrive, so that clipping and norms do not count the frozen rows."""
        if parameter is not None and parameter.requires_grad and parameter.is_leaf:
            present = parameter._post_accumulate_grad_hooks or {}
            if _zero_gradient not in present.values():
                parameter.register_post_accumulate_grad_hook(_zero_gradient)

    def before_step(self, optimizer: Optimizer) -> None:
        saved = _saved[optimizer] = []
        for parameter, rows in zip(*self.stepped_by(optimizer), strict=True):
            if parameter.requires_grad:
                self.installed(parameter, rows)
                _zero_gradient(parameter)
                indices = local_part(rows, parameter).nonzero().flatten().to(parameter.device)
                saved.append((parameter, indices, local(parameter).detach().index_select(0, indices)))

    def after_step(self, optimizer: Optimizer) -> None:
        for parameter, indices, values in _saved.pop(optimizer, ()):
            local(parameter).detach().index_copy_(0, indices, values)


FROZEN_ROWS = FrozenRows()


def _zero_gradient(parameter: Tensor) -> None:
    rows = next((rows for each, rows in FROZEN_ROWS.active() if each is parameter), None)
    if rows is None or parameter.grad is None:
        return
    rows = local_part(rows, parameter).to(parameter.device)
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        parameter.grad.values()[rows[parameter.grad.indices()[0]]] = 0
    else:
        local(parameter.grad).masked_fill_(rows.view(-1, *[1] * (parameter.ndim - 1)), 0)
