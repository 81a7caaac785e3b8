"""Finds the attentions whose output is linear in their value weights, whichever module makes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.analysis.calibration.attention_calls import AttentionRecorder, order_of
from workbench.analysis.calibration.products import Intercepting, Product
from workbench.analysis.calibration.weight_uses import WeightUse
from workbench.analysis.measure.calibration_data import Batch
from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing
from workbench.model.running.snapshot import Snapshot

_RECENT = 6  # products before the reader among which the values are sought
_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Attention:
    values: WeightUse
    part: int  # of the groups of that weight's layout
    rows_hc: Tensor  # of that part, for each channel of each head
    reader: WeightUse  # it reads the heads side by side


@interrupt_safe()
@torch.inference_mode(False)
def find_attentions(model: torch.nn.Module, uses: Sequence[WeightUse], batch: Batch) -> list[Attention]:
    snapshot, recorder = Snapshot(model), AttentionRecorder()
    by_id = {id(use.weight): use for use in uses if use.weight.ndim == 2}
    recent: list[tuple[Product, Tensor]] = []
    found: list[Attention] = []

    def note(product: Product, compute: Callable[[], Tensor]) -> Tensor:
        reader, last, recorder.last = by_id[id(product.weight)], recorder.last, None
        attention_call = last.by_head(product.input.shape[-1]) if last else None
        if (
            attention_call
            and reader.call_count == 1
            and order_of(attention_call.result_bhqc, product.input) is not None
        ):
            for made, output in reversed(recent):
                values = by_id[id(made.weight)]
                rows_hc = _rows_among(attention_call.values_bhsc, output)
                if rows_hc is not None and values.call_count <= values.layout.groups:
                    found.append(Attention(values, made.part.start or 0, rows_hc, reader))
                    break
        output = compute()
        recent[:] = [*recent[1 - _RECENT :], (product, output)]
        return output

    with observing(snapshot.instance()), batch.blamed(), recorder, Intercepting(snapshot.owners, by_id, note):
        outputs = output_tensors(batch.example.call(snapshot.root))
    return found if found and _is_basis_invariant(found, model, batch, outputs) else []


def _rows_among(values_bhsc: Tensor, output: Tensor) -> Tensor | None:
    """Which channel of a layer's output each value is. Sums tell, whatever the order of the positions."""
    batch, heads, sources, channels = values_bhsc.shape
    if output.numel() != batch * sources * output.shape[-1] or output.shape[-1] < heads * channels:
        return None

    def marks(rows: Tensor) -> Tensor:
        rows = rows.flatten(0, -2).cpu().double()
        return torch.stack([rows.sum(0), rows.abs().sum(0), rows.amax(0)], 1)

    wanted = marks(values_bhsc.transpose(1, 2).flatten(2))
    gaps, rows = torch.cdist(wanted, marks(output), p=1).min(1)
    is_found = bool((gaps <= 1e-9 * wanted[:, 1]).all()) and len(rows.unique()) == len(rows)
    return rows.view(heads, channels).to(output.device) if is_found else None


def _is_basis_invariant(found: list[Attention], model: torch.nn.Module, batch: Batch, outputs: list[Tensor]) -> bool:
    """Checks that nothing else reads the values: a change of their basis, undone in the reader, must not show."""
    snapshot = Snapshot(model)
    for attention in found:
        values, reader, rows_hc = attention.values, attention.reader, attention.rows_hc
        targets = [values.layout.matrices(snapshot.unshare(values.weight))[attention.part]]
        if values.bias is not None:
            targets.append(snapshot.unshare(values.bias).view(values.layout.groups, -1)[attention.part])
        for target in targets:
            target[rows_hc] = -2 * target[rows_hc.flip(1)]
        columns_ohc = reader.layout.matrices(snapshot.unshare(reader.weight))[0].unflatten(1, rows_hc.shape)
        columns_ohc.copy_(columns_ohc.flip(2) / -2)
    try:
        with observing(snapshot.instance()), batch.blamed():
            again = output_tensors(batch.example.call(snapshot.root))
    except WorkbenchError:
        return False
    tolerance = max(_ROUNDING, *(4 * torch.finfo(each.values.weight.dtype).eps for each in found))
    return len(again) == len(outputs) and all(
        ours.shape == theirs.shape and (ours.float() - theirs).norm() <= tolerance * theirs.float().norm()
        for ours, theirs in zip(again, outputs, strict=True)
    )
