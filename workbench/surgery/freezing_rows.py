"""The edits that freeze and unfreeze chosen rows of a tensor."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.structure import kinds
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery import python_code
from workbench.surgery.edit import Data, Edit, perform_once
from workbench.surgery.freezing import tie_notes
from workbench.surgery.report import Report
from workbench.tensors.chunks import shape_of

RowIndices = int | slice | Iterable[int] | Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class _RowEdit(Edit):
    """A resolved request has its rows as {"ranges": [[start, stop], ...]}, which stays short for a whole vocabulary.

    The result has the frozen rows of each tensor afterwards, in the same form.
    """

    positional = ("target", "rows")
    freezes: ClassVar[bool]
    target: Target
    rows: Any

    def resolve(self, context: ModelContext) -> Self:
        name, tensor = next(iter(tensors_with_rows(context.select(self.target)).items()))
        if not (flags := as_flags(self.rows, len(tensor), name)).any():
            raise WorkbenchError(f"rows is {self.rows!r}, which names no row of '{name}'.")
        return dataclasses.replace(self, target=context.spec(self.target), rows=as_ranges(flags))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        tree, changed, result = selection._tree, {}, {}
        for name, tensor in tensors_with_rows(selection).items():
            before, chosen = untrained_rows(tree, tensor), as_flags(self.rows, len(tensor), name)
            after = before | chosen if self.freezes else before & ~chosen
            if not torch.equal(before, after):
                set_frozen_rows(tensor, after, journal)
                changed[name], result[name] = tensor, as_ranges(after)
        state = "frozen" if self.freezes else "trainable"
        if not changed:
            return Report(f"Nothing changed: those rows are {state} already.", result={"frozen": {}})
        training = ", ".join(
            f"{int((~as_flags(result[n], len(t), n)).sum()):,} of {len(t):,} in {n!r}" for n, t in changed.items()
        )
        notes = tie_notes(selection, changed, f"partly {state}")
        return Report(f"Rows that train now: {training}.", list(changed), notes, {"frozen": result})

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        rows = request["rows"]
        if isinstance(rows, dict):
            spans = [(int(start), int(stop)) for start, stop in rows["ranges"]]
            items = [f"{start}" if stop == start + 1 else f"*range({start}, {stop})" for start, stop in spans]
            alone = len(items) == 1 and items[0].startswith("*")
            rows = python_code.Code(items[0][1:] if alone else f"[{', '.join(items)}]")
        return python_code.call(f"wb.{cls.kind}", [python_code.target_code(request["target"]), rows])


@dataclasses.dataclass(frozen=True, eq=False)
class FreezeRows(_RowEdit):
    kind = "freeze_rows"
    is_steerable = True
    freezes = True


@dataclasses.dataclass(frozen=True, eq=False)
class UnfreezeRows(_RowEdit):
    kind = "unfreeze_rows"
    is_steerable = True
    freezes = False


def untrained_rows(tree: Tree, tensor: Tensor) -> Tensor:
    """True for each row that does not train, whether it is frozen by itself or with the whole tensor."""
    rows = FROZEN_ROWS.of(tree, tensor) if tensor.requires_grad else None
    return torch.full((len(tensor),), not tensor.requires_grad, device="cpu") if rows is None else rows


def set_frozen_rows(tensor: Tensor, rows: Tensor, journal: Journal) -> None:
    """All or none of the rows is plain freezing or unfreezing, and needs no holder."""
    journal.set_trainable(tensor, not rows.all())
    journal.hold_rows(tensor, rows if rows.any() and not rows.all() else None)


def tensors_with_rows(selection: Selection) -> dict[str, Tensor]:
    """The target's parameters, which must have equally many rows, as the weight and the bias of a layer do."""
    tree = selection._tree
    chosen = {name: each for name, each in selection.parameters.items() if shape_of(each) and each.is_floating_point()}
    chosen = {
        n: each for n, each in chosen.items() if n in selection.roots or not tree.tensors[n].path.endswith(".lora")
    }
    if not chosen:
        raise WorkbenchError(f"There is no parameter with rows in {quoted(selection.roots)}.")
    sideways = any(kinds.input_axis(tree.tensors[name].module) == 0 for name in chosen)
    if len({len(each) for each in chosen.values()}) > 1 or (sideways and len(chosen) > 1):
        sizes = quoted(f"{name} ({len(each)})" for name, each in chosen.items())
        raise WorkbenchError(f"The rows of {sizes} do not correspond. Name one parameter.")
    return chosen


def as_flags(rows: Any, count: int, name: str) -> Tensor:
    try:
        return _flags(rows, count, name)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"rows must be indices, a slice or a boolean mask, but it is {rows!r}.") from error


def _flags(rows: Any, count: int, name: str) -> Tensor:
    flags = torch.zeros(count, dtype=torch.bool, device="cpu")
    if isinstance(rows, dict) and set(rows) == {"ranges"}:
        for start, stop in rows["ranges"]:
            if not 0 <= start <= stop <= count:
                raise WorkbenchError(f"'{name}' has {count:,} rows, so it has no rows {start:,} to {stop - 1:,}.")
            flags[start:stop] = True
        return flags
    if isinstance(rows, Tensor | np.ndarray):
        rows = rows.tolist()
    elif isinstance(rows, slice):
        rows = range(count)[rows]
    elif isinstance(rows, range):
        rows = rows[: 2 * count + 1]  # enough to hold a wrong one, if there is any
    listed = list(rows) if isinstance(rows, Iterable) else [rows]
    if len(listed) == count and all(isinstance(each, bool | np.bool_) for each in listed):
        return torch.tensor(listed, dtype=torch.bool, device="cpu")
    for row in listed:
        if not isinstance(row, numbers.Integral) or isinstance(row, bool) or not -count <= int(row) < count:
            raise WorkbenchError(f"'{name}' has {count:,} rows, and {row!r} is not one of them. Give indices.")
    flags[listed] = True
    return flags


def as_ranges(flags: Tensor) -> Data:
    edges = np.flatnonzero(np.diff(flags.numpy(), prepend=False, append=False))
    return {"ranges": edges.reshape(-1, 2).tolist()}


def freeze_rows(model: nn.Module, target: Target, rows: RowIndices, *, dry_run: bool = False) -> Report:
    """Stop chosen rows of a tensor from training. See `Workbench.freeze_rows`."""
    return perform_once(FreezeRows(target, rows), model, dry_run=dry_run)


def unfreeze_rows(model: nn.Module, target: Target, rows: RowIndices, *, dry_run: bool = False) -> Report:
    """Let chosen rows of a tensor train, and leave the others as they are. See `Workbench.unfreeze_rows`."""
    return perform_once(UnfreezeRows(target, rows), model, dry_run=dry_run)
