"""Rows of a trainable tensor that stay as they are.

As with masks, a holder sits on the module, and global hooks serve every optimizer. They put the rows back after each
step, because weight decay and earlier momentum move rows whose gradient is zero.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.model.state.step_hooks import uncompiled
from workbench.model.structure.tree import Tree
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import local, local_part, refuse_flattened_step

ATTRIBUTE = "_workbench_rows"
_holders: "weakref.WeakSet[RowHolder]" = weakref.WeakSet()
_saved: "weakref.WeakKeyDictionary[Any, list[tuple[Tensor, Tensor, Tensor]]]" = weakref.WeakKeyDictionary()


class RowHolder:
    """A flag for each row of some of a module's parameters: True where it is frozen.

    Pickled models name this class, so its module and its fields must stay as they are.
    """

    def __init__(self, module: nn.Module, rows: dict[str, Tensor]) -> None:
        self.parameters, self.rows = module._parameters, rows

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.retire(False)

    def retire(self, retired: bool) -> None:
        _install_hooks()
        (_holders.discard if retired else _holders.add)(self)
        for key in () if retired else self.rows:
            _hook_gradient(self.parameters.get(key))


def own_rows(module: nn.Module) -> dict[str, Tensor]:
    holder: RowHolder | None = module.__dict__.get(ATTRIBUTE)
    return dict(holder.rows) if holder else {}


def frozen_rows(tree: Tree, tensor: Tensor) -> Tensor | None:
    found = (own_rows(slot.module).get(slot.key) for slot in tree.aliases.get(id(tensor), []))
    return next((rows for rows in found if rows is not None), None)


def _held() -> dict[Tensor, Tensor]:
    """Each parameter that has frozen rows, with their flags."""
    pairs = ((holder.parameters.get(key), rows) for holder in list(_holders) for key, rows in holder.rows.items())
    return {p: rows for p, rows in pairs if p is not None and has_values(local(p)) and p.shape[:1] == rows.shape}


def _hook_gradient(parameter: Tensor | None) -> None:
    """Gradients are zeroed as they arrive, so that clipping and norms do not count the frozen rows."""
    if parameter is not None and parameter.requires_grad and parameter.is_leaf:
        present = parameter._post_accumulate_grad_hooks or {}
        if _zero_gradient not in present.values():
            parameter.register_post_accumulate_grad_hook(_zero_gradient)


def _zero_gradient(parameter: Tensor) -> None:
    if (rows := _held().get(parameter)) is None or parameter.grad is None:
        return
    rows = local_part(rows, parameter).to(parameter.device)
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        parameter.grad.values()[rows[parameter.grad.indices()[0]]] = 0
    else:
        local(parameter.grad).masked_fill_(rows.view(-1, *[1] * (parameter.ndim - 1)), 0)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: _save_rows(optimizer) if _holders else None)
    register_optimizer_step_post_hook(lambda optimizer, *_: _restore_rows(optimizer) if _holders else None)


@uncompiled
def _save_rows(optimizer: torch.optim.Optimizer) -> None:
    refuse_flattened_step(optimizer, ((holder.parameters, key) for holder in list(_holders) for key in holder.rows))
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    saved = _saved[optimizer] = []
    for parameter, rows in _held().items():
        if id(parameter) in stepped and parameter.requires_grad:
            _hook_gradient(parameter)
            _zero_gradient(parameter)
            indices = local_part(rows, parameter).nonzero().flatten().to(parameter.device)
            saved.append((parameter, indices, local(parameter).detach().index_select(0, indices)))


@uncompiled
def _restore_rows(optimizer: torch.optim.Optimizer) -> None:
    for parameter, indices, values in _saved.pop(optimizer, ()):
        local(parameter).detach().index_copy_(0, indices, values)
