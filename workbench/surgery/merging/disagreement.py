"""How far each source of a merge is from the base, and how much their changes disagree, a chunk at a time."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.progress import progress
from workbench.model.running.context import ModelContext
from workbench.surgery.merging.edit import Merge
from workbench.surgery.merging.pairing import Paired, paired


@dataclasses.dataclass(frozen=True)
class Changes:
    """Sums over some weights, which add up over layers. A change is a source less the base."""

    products: Tensor  # of each change with each
    base_squared: float = 0.0
    magnitude: float = 0.0  # of all the changes, in the L1 norm
    net: float = 0.0  # that of their sum

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        rows = [(each.products, each.base_squared, each.magnitude, each.net) for each in parts]
        products, *sums = zip(*rows, strict=True)
        return cls(torch.stack(products).sum(0), *map(sum, sums))

    @property
    def moved(self) -> list[float]:
        """Each change's norm, over the base's."""
        squares = self.products.diagonal().tolist()
        return [math.sqrt(x / self.base_squared) if self.base_squared else math.inf if x else 0.0 for x in squares]

    @property
    def cosine(self) -> float:
        """The mean over the pairs of sources that both moved. NaN if there is no such pair."""
        norms = self.products.diagonal().sqrt()
        moved = int((norms > 0).sum())
        cosines = (self.products / norms.outer(norms)).nan_to_num(0.0).triu(1)
        return float(cosines.sum()) / math.comb(moved, 2) if moved > 1 else math.nan

    @property
    def cancelled(self) -> float:
        """The share of all the movement that is lost when the changes are added, since their signs differ."""
        return max(1 - self.net / self.magnitude, 0.0) if self.magnitude else 0.0


class Disagreement(NamedTuple):
    layers: dict[str, Changes]  # in the model's order
    left_out: list[str]  # parameters that not all have, in this shape


def disagreement(context: ModelContext, edit: Merge) -> Disagreement:
    """Of the edit's sources, base and target. With no base, the model is the base."""
    edit = dataclasses.replace(edit, base=context.model if edit.base is None else edit.base).resolve(context)
    tree = context.tree()
    sources, base = paired(*edit.open(context.model), tree, edit.rename)
    assert base is not None
    operands, weights = [base, *sources], context.weights(tree)
    wanted = [
        name
        for name, parameter in context.select(edit.target).parameters.items()
        if parameter.is_floating_point() and weights[name].role != "adapter"
    ]
    common = [
        name for name in wanted if all(name in each.tensors and name not in each.indivisible for each in operands)
    ]
    layers: dict[str, list[Changes]] = {}
    with progress("Comparing", sum(base.tensors[name].nbytes for name in common), unit="B") as advance:
        for name in common:
            for part in zip(*(each.tensors[name].chunks() for each in operands), strict=True):
                layers.setdefault(tree.tensors[name].path or name, []).append(_changes(name, part, operands))
            advance(base.tensors[name].nbytes)
    if not layers:
        for each in operands:
            each.require(wanted, whole_model=False)
        raise WorkbenchError(f"{quoted(each.origin for each in operands)} have no float parameter in common.")
    totals = {layer: Changes.total(parts) for layer, parts in layers.items()}
    return Disagreement(totals, sorted(set(wanted) - set(common), key=wanted.index))


def _changes(name: str, chunks: Sequence[Tensor], operands: Sequence[Paired]) -> Changes:
    values = torch.stack([chunk.double() for chunk in chunks])
    for operand, total in zip(operands, values.sum(1).tolist(), strict=True):
        if not math.isfinite(total):
            raise WorkbenchError(f"{name!r} of '{operand.origin}' has NaN or infinite values.")
    base, changes = values[0], values[1:] - values[0]
    return Changes(
        changes @ changes.T, float(base @ base), float(changes.abs().sum()), float(changes.sum(0).abs().sum())
    )
