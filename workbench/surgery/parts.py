"""What the rebuilding edits have in common: copying and naming layers, and asking how they are called."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.torch_private import registered
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Layer, class_forward, class_names


def copied(module: nn.Module, memo: dict[int, Any], *, share: bool = False) -> nn.Module:
    """A copy with layers of its own. With `share`, its tensors are the original's. Ties hold across one `memo`."""
    if share:
        memo.update({id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
    for each in module.modules():  # such as the weight that torch.nn.utils.weight_norm computes before each call
        computed = (value for value in vars(each).values() if isinstance(value, Tensor) and not value.is_leaf)
        memo.update({id(value): value.detach().clone() for value in computed})
    try:
        twin = copy.deepcopy(module, memo)
    except Exception as error:
        raise WorkbenchError(f"The {type(module).__name__} cannot be copied ({describe_error(error)}).") from error
    for parameter in twin.parameters():
        if not parameter.is_leaf:  # TorchScript's copies would send their gradients to the original
            parameter.detach_().requires_grad_()
    return twin


def outermost_layers(selection: Selection, action: str) -> list[Layer]:
    """The roots of a selection, which must be layers. A module that is in several places is listed once."""
    layers = selection._tree.layers
    if tensors := [name for name in selection.roots if name not in layers]:
        raise WorkbenchError(f"{quoted(tensors)} is a tensor, but {action} takes whole layers. Name its layer.")
    return each_once(layers[name] for name in selection.roots)


def each_once(layers: Iterable[Layer]) -> list[Layer]:
    first: dict[int, Layer] = {}
    for layer in layers:
        first.setdefault(id(layer.module), layer)
    return list(first.values())


def is_callable_layer(module: nn.Module) -> bool:
    """Not so for a container such as `nn.ModuleList`."""
    return class_forward(module) is not nn.Module.forward and hasattr(module, "forward")


def computes_plainly(module: nn.Module) -> bool:
    """Whether it is a linear, conv or embedding layer that uses its own `weight` just as PyTorch's classes do."""
    stock = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    transposed = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    cls = type(module)
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    known = owner in (*stock, *transposed) or (owner.__name__ == "Conv1D" and "Conv1D" in class_names(cls))  # type: ignore[arg-type]
    return known and registered(module._parameters, "weight") is not None


def free_name(wanted: str, taken: Iterable[str]) -> str:
    """`wanted`, or else with the first free suffix of _2, _3 and so on."""
    used = {*taken, *dir(nn.Sequential), "training"}
    return next(name for n in range(1, len(used) + 2) if (name := wanted if n == 1 else f"{wanted}_{n}") not in used)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or "." in name:
        raise WorkbenchError(f"A layer's name must be text with no dot in it, but it is {name!r}.")
    return name
