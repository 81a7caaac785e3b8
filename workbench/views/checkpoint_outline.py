"""A checkpoint as rows: what its explorer, its table and its text form all show."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import bytes_text, counted, percent, short_number
from workbench.checkpoints.companions.combining import combined
from workbench.checkpoints.companions.group import Group, form_of
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.ordering import in_depth_order
from workbench.checkpoints.reader import CheckpointReader
from workbench.checkpoints.stored import StoredTensor, dtype_name
from workbench.checkpoints.summary import Summary, summarize_values
from workbench.checkpoints.walking import tensors_in
from workbench.views.listing import Listing, chosen_rows
from workbench.views.name_tree import NameTree
from workbench.views.outline import shape_text, sharing_text

if TYPE_CHECKING:
    from pandas import DataFrame

READ_UNASKED = 10**9  # bytes: a larger checkpoint's values are read only on request
_EXTRAS_SHOWN = 20
_VALUE_FIELDS = ("zeros", "sparsity", "nans", "infinities", "min", "max", "mean", "std")


class CheckpointOutline:
    """An item is the index of a tensor. Totals count a tied tensor once, and no values are read until `read`.

    A quantized weight is one item, with the shape and values that it stands for and the bytes that it takes. Any other
    group keeps its parts, and its main tensor has the values of the whole.
    """

    def __init__(self, checkpoint: CheckpointReader, *, histograms: bool = False) -> None:
        self.checkpoint = checkpoint
        in_order = {name: checkpoint._stored[name] for name in in_depth_order(checkpoint)}
        logical = combined(in_order, (each for each in checkpoint._groups if each.is_quantized and not each.problem))
        self.names, self.tensors = list(logical), list(logical.values())
        self.is_quantized = any(tensor.encoding for tensor in self.tensors)
        self.groups = {name: group for group in checkpoint.shared for name in group}
        self.unreadable = checkpoint.unreadable
        self.failures: dict[str, str] = {}  # by the name of each tensor whose reading went wrong
        groups = {group.main: group for group in checkpoint._groups if group.is_quantized or not group.problem}
        self.weights = [groups.get(name, tensor) for name, tensor in zip(self.names, self.tensors, strict=True)]
        self._companions = {name for group in groups.values() for name in group.parts} - groups.keys()
        self._not_finite_elsewhere: dict[str, str] | None = None
        self._histograms = histograms
        self._summaries: dict[Hashable, Summary] = {}

    @functools.cached_property
    def tree(self) -> NameTree:
        return NameTree(self.names)

    def distinct(self, items: Iterable[int]) -> list[StoredTensor]:
        return list({self.tensors[item].view: self.tensors[item] for item in items}.values())

    def to_look_at(self, items: list[int]) -> list[int]:
        """The weight matrices, or else everything: variances and counters would squeeze a histogram into a spike."""
        weights = (item for item in items if self.names[item] not in self._companions)
        return [item for item in weights if _is_matrix(self.names[item], self.tensors[item])] or items

    def unread_bytes(self, items: Iterable[int]) -> int:
        unread = (item for item in items if self.weights[item].view not in self._summaries)
        return sum(tensor.stored_bytes for tensor in self.distinct(unread))

    def read(self, items: Iterable[int], progress: Callable[[int], object] = int) -> None:
        """Measure these tensors, telling `progress` the bytes of each. One that cannot be read counts as empty."""
        for item in items:
            weight = self.weights[item]
            if weight.view not in self._summaries:
                try:
                    found = Summary() if weight.problem else summarize_values(weight, histogram=self._histograms)
                except WorkbenchError as error:
                    found, self.failures[self.names[item]] = Summary(), str(error)
                self._summaries[weight.view] = found
                progress(self.tensors[item].stored_bytes)

    @functools.cached_property
    def _elsewhere(self) -> dict[str, StoredTensor]:
        """The file's other arrays of floats, such as an average or Adam's moments. A lone Inf is a best loss so far."""
        with reading(self.checkpoint.name):
            found = tensors_in(self.checkpoint.extras._entries) | self.checkpoint._other_copy
        return {name: each for name, each in found.items() if each.problem or (each.shape and _is_float(each))}

    def read_the_rest(self, most_bytes: float) -> None:
        """Look for NaN and Inf outside the weights, unless that means reading more than this."""
        if self._not_finite_elsewhere is not None or sum(each.nbytes for each in self._elsewhere.values()) > most_bytes:
            return
        found = {}
        for name, tensor in self._elsewhere.items():
            try:
                found[name] = not_finite_text(summarize_values(tensor))
            except WorkbenchError as error:
                found[name] = str(error)
        self._not_finite_elsewhere = {name: text for name, text in found.items() if text}

    def summaries(self, items: Iterable[int]) -> list[Summary] | None:
        """None unless all of them have been read."""
        views = dict.fromkeys(self.weights[item].view for item in items)
        return [self._summaries[view] for view in views] if all(view in self._summaries for view in views) else None

    def total(self, items: Iterable[int]) -> Summary | None:
        summaries = self.summaries(items)
        return None if summaries is None else sum(summaries, Summary())

    def count_unreadable(self, items: Iterable[int]) -> int:
        if not self.unreadable and not self.failures:
            return 0
        return sum(self.names[item] in self.unreadable or self.names[item] in self.failures for item in items)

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
            by_dtype[form_of(tensor)] = by_dtype.get(form_of(tensor), 0) + tensor.stored_bytes
        # A step counter beside a norm layer does not make its dtypes mixed.
        kinds = {form_of(tensor) for tensor in tensors if tensor.shape}
        dtype = max(by_dtype, key=by_dtype.__getitem__, default="") + " +" * (len(kinds) > 1)
        shape = "" if item is None else shape_text(self.tensors[item].shape)
        if item is not None and self.tensors[item].problem and not self.tensors[item].numel:
            return "", "", "", ""
        return dtype, shape, short_number(sum(tensor.numel for tensor in tensors)), bytes_text(sum(by_dtype.values()))

    def bits_text(self, items: Iterable[int]) -> str:
        """For each value, with its share of the scales."""
        items = list(items)
        tensors = self.distinct(items)
        count = sum(tensor.numel for tensor in tensors)
        if not count or any(self.names[item] in self.unreadable and not self.tensors[item].encoding for item in items):
            return ""  # nobody knows how many values those bytes stand for
        return f"{8 * sum(tensor.stored_bytes for tensor in tensors) / count:.3g}"

    @functools.cached_property
    def numel(self) -> int:
        return sum(tensor.numel for tensor in self.distinct(range(len(self.names))))

    def headline(self) -> list[str]:
        checkpoint, total = self.checkpoint, self.total(range(len(self.names)))
        parts = [checkpoint.name, checkpoint.format, counted(len(self.names), "tensor")]
        parts += [f"{short_number(self.numel)} values", bytes_text(checkpoint.nbytes)]
        if self.is_quantized and (bits := self.bits_text(range(len(self.names)))):
            parts.append(f"{bits} bits per value")
        if missed := len(self.unreadable) + len(self.failures):
            return [*parts, f"{missed:,} unreadable", *filter(None, [not_finite_text(total or Summary())])]
        if total is not None and total.size:
            is_all_finite = not self._elsewhere or self._not_finite_elsewhere == {}
            finite = "no NaN or Inf" if is_all_finite else "finite weights"
            parts += [f"{percent(total.sparsity)} zero", not_finite_text(total) or finite]
        return parts

    def notes(self) -> list[str]:
        checkpoint, notes = self.checkpoint, []
        if checkpoint.key:
            notes.append(f"These are the {'averaged ' * checkpoint.is_ema}weights under {checkpoint.key!r}.")
        if checkpoint.other_keys:
            notes.append(f"There are more under {quoted(checkpoint.other_keys)}.")
        notes += [checkpoint.ema_note] if checkpoint.ema_note else []
        if kinds := Counter(each.encoding.kind for each in self.tensors if each.encoding and not each.problem):
            listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
            notes.append(f"Quantized weights ({listed}) are shown as the values that they stand for.")
        if groups := [each for each in self.weights if isinstance(each, Group) and not (each.problem or each.encoding)]:
            listed = ", ".join(dict.fromkeys(group.kind for group in groups))
            notes.append(
                f"The values of {quoted(each.main for each in groups)} are read with their companions ({listed})."
            )
        if found := self._not_finite_elsewhere:
            shown = [f"{name!r} ({text})" for name, text in list(found.items())[:3]]
            more = f" and {len(found) - 3:,} more" if len(found) > 3 else ""
            notes.append(f"Outside these weights, check {', '.join(shown)}{more}.")
        notes += [unreadable_text(self.unreadable)] if self.unreadable else []
        return notes + ([self.failure_text()] if self.failures else [])

    def failure_text(self) -> str:
        return f"The values of {quoted(self.failures)} are not readable. {next(iter(self.failures.values()))}"

    def listing(self, depth: int | None = None) -> Listing:
        rows, notes = chosen_rows(self.tree, depth)
        cells = []
        for row in rows:
            total = self.total(self.tree.under(row))
            zero, broken = (percent(total.sparsity), not_finite_text(total)) if total and total.size else ("", "")
            if self.count_unreadable(self.tree.under(row)):
                zero, broken = "", broken or "unreadable"
            bits = [self.bits_text(self.tree.under(row))] if self.is_quantized else []
            cells.append([*self.sizes(row), *bits, zero, broken, self.sharing_text(row)])
        notes += [" ".join(about)] if (about := self.notes()) else []
        extras = [f"  {key}: {text}" for key, text in self.checkpoint.extras.previews().items()]
        notes += ["Extras:", *extras[:_EXTRAS_SHOWN]] if extras else []
        notes += [f"  … and {len(extras) - _EXTRAS_SHOWN:,} more"] * (len(extras) > _EXTRAS_SHOWN)
        headings = ("Dtype", "Shape", "Values", "Bytes", *["Bits"] * self.is_quantized, "Zero", "Not finite", "Storage")
        return Listing(self.headline(), self.tree.indented(rows), headings, cells, headings[2:-1], notes)

    def record(self, item: int) -> dict[str, Any]:
        """Its figures about values are None if it has not been read."""
        tensor, weight = self.tensors[item], self.weights[item]
        found = self._summaries.get(weight.view)
        record: dict[str, Any] = {"name": self.names[item], "shape": tensor.shape, "dtype": dtype_name(tensor.dtype)}
        record |= {"values": tensor.numel, "bytes": tensor.stored_bytes, "shared_with": self.shared_with(item, 100)}
        record["read_as"] = weight.kind if isinstance(weight, Group) else weight.encoding and weight.encoding.kind
        record["bits"] = 8 * tensor.stored_bytes / tensor.numel if self.bits_text([item]) else None
        record["unreadable"] = weight.problem or self.failures.get(self.names[item])
        if found is None or record["unreadable"]:
            return record | dict.fromkeys(_VALUE_FIELDS)
        figures = (found.zeros, found.sparsity, found.nans, found.infinities, found.low, found.high, found.mean)
        return record | dict(zip(_VALUE_FIELDS, (*figures, found.deviation), strict=True))


def _is_float(tensor: StoredTensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _is_matrix(name: str, tensor: StoredTensor) -> bool:
    is_mask = name.endswith(("bias", "mask"))  # GPT-2 calls its causal mask a bias
    return not is_mask and len(tensor.shape) > 1 and tensor.dtype not in (torch.int64, torch.bool)


def tensor_table(checkpoint: CheckpointReader, *, values: bool) -> "DataFrame":
    import pandas as pd

    outline = CheckpointOutline(checkpoint)
    items = range(len(outline.names))
    outline.read(items if values else ())
    if outline.failures:
        raise WorkbenchError(outline.failure_text())
    columns = ["name", "shape", "dtype", "values", "bytes", *(_VALUE_FIELDS if values else ()), "shared_with"]
    columns += ["read_as", "bits", "unreadable"] * bool(
        checkpoint._groups or outline.unreadable or outline.is_quantized
    )
    return pd.DataFrame(map(outline.record, items), columns=columns).set_index("name")


def unreadable_text(problems: Mapping[str, str]) -> str:
    name, problem = next(iter(problems.items()))
    others = f" and {len(problems) - 1:,} more" if len(problems) > 1 else ""
    return f"Cannot read {name!r}{others}: {problem}."


def not_finite_text(summary: Summary) -> str:
    counts = {"NaN": summary.nans, "Inf": summary.infinities}
    return ", ".join(f"{short_number(count)} {kind}" for kind, count in counts.items() if count)
