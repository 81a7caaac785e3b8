"""A checkpoint as rows: what its explorer, its table and its text form all show."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, short_number
from workbench.checkpoints.ordering import in_depth_order
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor, dtype_name
from workbench.checkpoints.summary import Summary, summarise_values
from workbench.views.listing import Listing, bytes_text, chosen_rows
from workbench.views.name_tree import NameTree
from workbench.views.outline import percent, shape_text, sharing_text

if TYPE_CHECKING:
    from pandas import DataFrame

READ_UNASKED = 10**9  # bytes: a larger checkpoint's values are read only on request
_EXTRAS_SHOWN = 20
_VALUE_FIELDS = ("zeros", "sparsity", "nans", "infinities", "min", "max", "mean", "std")


class CheckpointOutline:
    """An item is the index of a tensor. Totals count a tied tensor once, and no values are read until `read`."""

    def __init__(self, checkpoint: CheckpointReader, *, histograms: bool = False) -> None:
        self.checkpoint = checkpoint
        self.names = in_depth_order(checkpoint)
        self.tensors = [checkpoint._stored[name] for name in self.names]
        self.groups = {name: group for group in checkpoint.shared for name in group}
        self.problems: dict[str, str] = {}  # by the name of each tensor that could not be read
        self._histograms = histograms
        self._summaries: dict[Hashable, Summary] = {}

    @functools.cached_property
    def tree(self) -> NameTree:
        return NameTree(self.names)

    def distinct(self, items: Iterable[int]) -> list[StoredTensor]:
        return list({self.tensors[item].view: self.tensors[item] for item in items}.values())

    def to_look_at(self, items: list[int]) -> list[int]:
        """The weight matrices, or else everything: variances and counters would squeeze a histogram into a spike."""
        return [item for item in items if _is_matrix(self.names[item], self.tensors[item])] or items

    def unread_bytes(self, items: Iterable[int]) -> int:
        return sum(tensor.nbytes for tensor in self.distinct(items) if tensor.view not in self._summaries)

    def read(self, items: Iterable[int], progress: Callable[[int], object] = int) -> None:
        """Measure these tensors, telling `progress` the bytes of each. One that cannot be read counts as empty."""
        for item in items:
            tensor = self.tensors[item]
            if tensor.view not in self._summaries:
                try:
                    self._summaries[tensor.view] = summarise_values(tensor, histogram=self._histograms)
                except WorkbenchError as error:
                    self._summaries[tensor.view], self.problems[self.names[item]] = Summary(), str(error)
                progress(tensor.nbytes)

    def summaries(self, items: Iterable[int]) -> list[Summary] | None:
        """None unless all of them have been read."""
        views = [tensor.view for tensor in self.distinct(items)]
        return [self._summaries[view] for view in views] if all(view in self._summaries for view in views) else None

    def total(self, items: Iterable[int]) -> Summary | None:
        summaries = self.summaries(items)
        return None if summaries is None else sum(summaries, Summary())

    def shared_with(self, item: int, most: int | None = None) -> list[str]:
        group = self.groups.get(self.names[item], [])
        return [name for name in group[: most and most + 1] if name != self.names[item]][:most]

    def sharing_text(self, row: int) -> str:
        """Of a tensor, or of a layer that holds it directly."""
        own = [each for each in range(row, self.tree.ends[row]) if row in (each, self.tree.parents[each])]
        items = (item for each in own if (item := self.tree.items[each]) is not None)
        return sharing_text(next(filter(None, (self.shared_with(item, 4) for item in items)), []))

    def sizes(self, row: int) -> tuple[str, str, str, str]:
        """The dtype, shape, values and bytes of a row. A layer's dtype is the one that most of its bytes have."""
        item, tensors = self.tree.items[row], self.distinct(self.tree.under(row))
        by_dtype: dict[str, int] = {}
        for tensor in tensors:
            by_dtype[dtype_name(tensor.dtype)] = by_dtype.get(dtype_name(tensor.dtype), 0) + tensor.nbytes
        # A step counter beside a norm layer does not make its dtypes mixed.
        kinds = {tensor.dtype for tensor in tensors if tensor.shape}
        dtype = max(by_dtype, key=by_dtype.__getitem__, default="") + " +" * (len(kinds) > 1)
        shape = "" if item is None else shape_text(self.tensors[item].shape)
        return dtype, shape, short_number(sum(tensor.numel for tensor in tensors)), bytes_text(sum(by_dtype.values()))

    def headline(self) -> list[str]:
        checkpoint, total = self.checkpoint, self.total(range(len(self.names)))
        parts = [checkpoint.name, checkpoint.format, counted(len(checkpoint), "tensor")]
        parts += [f"{short_number(checkpoint.numel)} values", bytes_text(checkpoint.nbytes)]
        if total is not None and total.size and not self.problems:
            parts += [f"{percent(total.sparsity)} zero", not_finite_text(total) or "no NaN or Inf"]
        return parts

    def notes(self) -> list[str]:
        checkpoint, notes = self.checkpoint, []
        if checkpoint.key:
            notes.append(f"These are the {'averaged ' * checkpoint.is_ema}weights under {checkpoint.key!r}.")
        if checkpoint.other_keys:
            notes.append(f"There are more under {quoted(checkpoint.other_keys)}.")
        if self.problems:
            notes.append(self.problem_text())
        return notes

    def problem_text(self) -> str:
        return f"The values of {quoted(self.problems)} are not readable. {next(iter(self.problems.values()))}"

    def listing(self, depth: int | None = None) -> Listing:
        rows, notes = chosen_rows(self.tree, depth)
        cells = []
        for row in rows:
            total = self.total(self.tree.under(row))
            zero, broken = (percent(total.sparsity), not_finite_text(total)) if total and total.size else ("", "")
            cells.append([*self.sizes(row), zero, broken, self.sharing_text(row)])
        notes += [" ".join(about)] if (about := self.notes()) else []
        extras = [f"  {key}: {text}" for key, text in self.checkpoint.extras.previews().items()]
        notes += ["Extras:", *extras[:_EXTRAS_SHOWN]] if extras else []
        notes += [f"  … and {len(extras) - _EXTRAS_SHOWN:,} more"] * (len(extras) > _EXTRAS_SHOWN)
        headings = ("Dtype", "Shape", "Values", "Bytes", "Zero", "Not finite", "Storage")
        return Listing(self.headline(), self.tree.indented(rows), headings, cells, headings[2:6], notes)

    def record(self, item: int) -> dict[str, Any]:
        """Its figures about values are None if it has not been read."""
        tensor, found = self.tensors[item], self._summaries.get(self.tensors[item].view)
        record: dict[str, Any] = {"name": self.names[item], "shape": tensor.shape, "dtype": dtype_name(tensor.dtype)}
        record |= {"values": tensor.numel, "bytes": tensor.nbytes, "shared_with": self.shared_with(item, 100)}
        if found is None or found.size != tensor.numel:
            return record | dict.fromkeys(_VALUE_FIELDS)
        figures = (found.zeros, found.sparsity, found.nans, found.infinities, found.low, found.high, found.mean)
        return record | dict(zip(_VALUE_FIELDS, (*figures, found.deviation), strict=True))


def _is_matrix(name: str, tensor: StoredTensor) -> bool:
    is_mask = name.endswith(("bias", "mask"))  # GPT-2 calls its causal mask a bias
    return not is_mask and len(tensor.shape) > 1 and tensor.dtype not in (torch.int64, torch.bool)


def tensor_table(checkpoint: CheckpointReader, *, values: bool) -> "DataFrame":
    import pandas as pd

    outline, items = CheckpointOutline(checkpoint), range(len(checkpoint))
    outline.read(items if values else ())
    if outline.problems:
        raise WorkbenchError(outline.problem_text())
    columns = ["name", "shape", "dtype", "values", "bytes", *(_VALUE_FIELDS if values else ()), "shared_with"]
    return pd.DataFrame(map(outline.record, items), columns=columns).set_index("name")


def not_finite_text(summary: Summary) -> str:
    counts = {"NaN": summary.nans, "Inf": summary.infinities}
    return ", ".join(f"{short_number(count)} {kind}" for kind, count in counts.items() if count)
