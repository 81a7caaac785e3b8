"""What foreign tensors are paired with, and the evidence that it can give about layouts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from workbench.checkpoints.delta import measure_delta
from workbench.checkpoints.stored import Encoding, Shape, StoredTensor, Unreadable, in_memory
from workbench.model.structure.tree import Tree

_FURTHEST = 0.7  # relative error; two-bit codes are near 0.4, and unrelated or reordered weights near 1.4


@dataclass
class Counterparts:
    """The tensors of a model, whose layers say how they are laid out, or of a checkpoint, whose values do."""

    shapes: Mapping[str, Shape]
    tree: Tree | None = None
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)

    def owner(self, name: str) -> nn.Module | None:
        layer = self.tree.layers.get(name.rpartition(".")[0]) if self.tree else None
        return layer.module if layer else None

    def borne_out(self, name: str, options: Iterable[StoredTensor]) -> StoredTensor | None:
        """The layout whose first values are nearest to those of `name`, if they are near at all."""
        other = self.tensors.get(name)
        if other is None or other.problem or not other.numel:
            return None
        fitting = [each for each in options if each.shape == other.shape and not each.problem]
        start = in_memory(first_values(other)) if fitting else other
        errors = [measure_delta(start, in_memory(first_values(each))).relative for each in fitting]
        return fitting[errors.index(min(errors))] if errors and min(errors) < _FURTHEST else None


class NativeTensor(NamedTuple):
    sources: list[str]
    tensor: StoredTensor
    how: str


class NativeTensors(NamedTuple):
    found: dict[str, NativeTensor]  # by the new name
    failures: dict[str, str]  # by the old name


def first_values(tensor: StoredTensor) -> Tensor:
    return next(tensor.chunks())


def rearranged(sources: list[StoredTensor], shape: Shape, change: Callable[..., Tensor]) -> StoredTensor:
    """`change` is given their values."""
    first, problem = sources[0], next(filter(None, (each.problem for each in sources)), None)
    if problem:
        return Unreadable(shape, first.dtype, problem)
    made = StoredTensor(shape, first.dtype, lambda: change(*(each.values() for each in sources)).contiguous())
    made.encoding = joint_encoding(sources)
    return made


def joint_encoding(sources: list[StoredTensor]) -> Encoding | None:
    kinds = dict.fromkeys(each.encoding.kind for each in sources if each.encoding)
    return Encoding(" and ".join(kinds), sum(each.stored_bytes for each in sources)) if kinds else None


def transposed(tensor: StoredTensor) -> StoredTensor:
    return rearranged([tensor], tensor.shape[::-1], Tensor.t)
