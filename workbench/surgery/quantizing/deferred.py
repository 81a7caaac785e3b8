"""Rounding that waits until the weights are read, one tensor at a time. It gives the bits that `Quantize` gives."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.stored import StoredTensor
from workbench.model.state.grid import Grid, Scheme
from workbench.tensors.deferred import Deferred, Derived, IndexSelected, Values


def require_finite(name: str, weight: Tensor) -> None:
    if not all(end.isfinite() for end in weight.detach().aminmax()):
        raise WorkbenchError(f"{name!r} holds NaN or infinity, so no grid fits it. Reload or mend it first.")


class Rounded(Derived):
    def __init__(self, name: str, parent: Deferred, scheme: Scheme) -> None:
        if not parent.dtype.is_floating_point or parent.dtype.itemsize < 2:
            raise WorkbenchError(f"'{name}' is already packed as {parent.dtype}. Use floating-point weights.")
        super().__init__(parent)
        self._name, self.scheme = name, scheme

    def read(self) -> Values:
        tensor, mask = self.parent.read()
        return Values(self.grid(tensor).rounded(tensor), mask)

    def grid(self, original: Tensor | None = None) -> Grid:
        original = self.parent.read().tensor if original is None else original
        require_finite(self._name, original)
        return self.scheme.fit(original)


class Released(Derived):
    """The same values, with no grid."""

    def read(self) -> Values:
        return self.parent.read()


def rounding_of(tensor: Deferred) -> tuple[Rounded, list[Mapping[int, Tensor]]] | None:
    """The step that gave a tensor its grid, and the cuts since. Pruning keeps a weight on its grid."""
    cuts: list[Mapping[int, Tensor]] = []
    while isinstance(tensor, Derived) and not isinstance(tensor, Released):
        if isinstance(tensor, Rounded):
            return tensor, cuts[::-1]
        cuts += [tensor.kept] if isinstance(tensor, IndexSelected) else []
        tensor = tensor.parent
    return None


def stored_grids(tensors: Mapping[str, Deferred]) -> dict[str, StoredTensor]:
    """Each is fitted again as it is written, since the grids of a large model would not fit in memory together."""
    stored = {}
    for name, tensor in tensors.items():
        if (found := rounding_of(tensor)) is None:
            continue
        scheme, cuts = found[0].scheme, found[1]
        if scheme.group_size and any(scheme.axes.inputs in kept for kept in cuts):
            raise WorkbenchError(
                f"A step cuts the inputs of {name!r} after it was quantized in groups, which cannot be streamed. "
                "Quantize last."
            )
        size = scheme.encoded_size(tensor.shape)
        stored[name] = StoredTensor((size,), torch.uint8, functools.partial(_encoded, *found))
    return stored


def _encoded(rounded: Rounded, cuts: list[Mapping[int, Tensor]]) -> Tensor:
    return functools.reduce(Grid.cut, cuts, rounded.grid()).encoded
