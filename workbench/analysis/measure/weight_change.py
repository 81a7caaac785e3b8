"""How far the weights have moved, by edits or by training, without keeping a copy of them.

Each large tensor is remembered as a CountSketch: sums of its values under fixed random signs. The sketch is linear and
keeps lengths to within a few percent, so the distance between two sketches estimates that between the tensors.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.model.structure.tree import Slot, Tree
from workbench.tensors.chunks import element_count, has_values

_BUCKETS, _ROWS = 2048, 128
_QUICK_LAYERS, _QUICK_VALUES = 5000, 500_000_000
_ROUNDING = 1e-6  # sums differ by this much between devices


class _Sketch(NamedTuple):
    shape: torch.Size
    values: Tensor


class StartingWeights:
    """Sketches by module and key, so that they follow layers that are renumbered. A context attachment."""

    def __init__(self) -> None:
        self.is_taken = False
        self.is_late = False  # taken only when it was first asked for
        self._sketches = WeakIdKeyDictionary()

    def take_if_quick(self, model: nn.Module) -> None:
        values = 0
        for count, module in enumerate(model.modules()):
            values += sum(element_count(each) for each in module._parameters.values() if each is not None)
            if count > _QUICK_LAYERS or values > _QUICK_VALUES:
                return
        self.take(Tree(model))

    def take(self, tree: Tree) -> None:
        for slot in tree.tensors.values():
            if _is_readable(slot):
                self._sketches.setdefault(slot.module, {})[slot.key] = _Sketch(slot.tensor.shape, _sketch(slot.tensor))
        self.is_taken = True

    def squares(self, slots: list[Slot]) -> tuple[float, float] | None:
        """Of one tensor, the squared norms of its change and of its start. Infinite if it is new or resized."""
        if not _is_readable(slot := slots[0]):
            return None
        start = next(filter(None, (self._sketches.get(each.module, {}).get(each.key) for each in slots)), None)
        if start is None or start.shape != slot.tensor.shape:
            return np.inf, np.inf
        before = start.values.double()
        moved, size = float((_sketch(slot.tensor) - before).square().sum()), float(before.square().sum())
        is_rounding = slot.tensor.numel() > _BUCKETS and moved < _ROUNDING**2 * size
        return 0.0 if is_rounding else np.nan if moved == np.inf else moved, size


def _is_readable(slot: Slot) -> bool:
    tensor = slot.tensor  # one of 8 bits or fewer holds codes, which mean nothing without their scales
    return slot.is_parameter and has_values(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


def _sketch(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    if len(flat) <= _BUCKETS:
        return flat.to("cpu", torch.float32, copy=True)
    signs = _signs(tensor.device)
    total = torch.zeros(_BUCKETS, dtype=torch.float32, device=tensor.device)
    for number, chunk in enumerate(flat.split(_BUCKETS * _ROWS)):
        values = chunk.float()
        if rest := -len(values) % _BUCKETS:
            values = torch.nn.functional.pad(values, (0, rest))
        rows = values.view(-1, _BUCKETS)
        # Each chunk flips the buckets in its own way, or a change that repeats in every chunk would not average out.
        total += (rows * signs[: len(rows)]).sum(0) * signs[0].roll(number)
    return total.cpu()


@functools.cache
def _signs(device: torch.device) -> Tensor:
    bits = np.random.default_rng(0).integers(0, 2, (_ROWS, _BUCKETS))
    return torch.as_tensor(2 * bits - 1, dtype=torch.float32, device=device)
