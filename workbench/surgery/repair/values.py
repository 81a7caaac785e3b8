"""Refits each remaining head's value and output projections together, to make up for the removed heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.analysis.calibration.attention_calls import AttentionCall, as_rows, by_sample, order_of
from workbench.analysis.calibration.attentions import Attention, find_attentions
from workbench.analysis.calibration.moments import Moments, arithmetic_dtype, bytes_needed
from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.calibration.sweep import Sweep, Visit
from workbench.analysis.calibration.weight_uses import WeightUse, agreed
from workbench.analysis.measure.calibration_data import Calibration
from workbench.analysis.solvers.heads import fitted_head
from workbench.analysis.solvers.regression import finite
from workbench.model.journal import Journal

_MISMATCH = 0.05  # more than rounding in half precision, and less than another order of the rows


def attentions_to_fit(uses: Sequence[WeightUse], calibration: Calibration, journal: Journal) -> list[Attention]:
    """A head may average a whole sample, so it takes a sample for each input, however many tokens those have."""
    samples = calibration.averaged(sum(batch.samples for batch in calibration.batches)) * calibration.ranks
    free = [use for use in uses if use.weight.ndim == 2 and journal.mask(use.weight) is None]
    if not any(use.layout.inputs <= samples for use in free):
        return []
    found = {
        each.reader: each
        for each in find_attentions(journal.model, free, min(calibration.batches, key=lambda batch: batch.elements))
        if each.rows_hc.shape[1] < each.values.layout.inputs <= samples
        if bytes_needed(_layout_of_head(each), each.reader.weight) <= calibration.statistics_budget
        if each.reader.is_plain or each.reader.module is each.values.module
    }
    return [found[reader] for reader in agreed(list(found), calibration)]


def _layout_of_head(attention: Attention) -> MatmulLayout:
    return MatmulLayout((attention.reader.layout.outputs, attention.values.layout.inputs), 1)


@dataclass
class _Batch:
    visit: Visit  # to the reader
    attention_call: AttentionCall
    inputs_bsi: Tensor
    sequence_first: bool  # at the reader
    heads_rhc: Tensor
    error_ro: Tensor
    real: Tensor | slice  # the rows that count
    weights_r: Tensor | None  # of those

    def attended(self, head: int, values_bsc: Tensor) -> Tensor:
        return as_rows(self.attention_call.of(head, values_bsc), self.sequence_first)

    def sums_to_one(self) -> bool:
        """Only attention probabilities that sum to one turn the value bias into a constant that the fit can ignore."""
        ones_bs1 = torch.ones_like(self.inputs_bsi[..., :1])
        sums = (self.attended(head, ones_bs1)[self.real] for head in range(self.heads_rhc.shape[1]))
        return all(float((each - 1).abs().mean()) < _MISMATCH for each in sums)


class ValueFit:
    """Make it while the sweep is at the reader, once that has been refitted, with the visits to both layers."""

    def __init__(self, attention: Attention, sweep: Sweep, at_values: list[Visit], at_reader: list[Visit]) -> None:
        self._attention, self._sweep = attention, sweep
        values, reader = attention.values, attention.reader
        dtype, self._whiten = arithmetic_dtype(values.weight), sweep.fisher.whitener(reader)
        self._values_goi = values.layout.matrices(values.weight.detach().to(dtype, copy=True))
        self._reader_oi = reader.layout.matrices(reader.weight.detach().to(dtype, copy=True))[0]
        bias = values.weight.new_zeros(self._values_goi.shape[:2]) if values.bias is None else values.bias.detach()
        self._bias_go = bias.to(dtype, copy=True).view(values.layout.groups, -1)
        sources = {visit.run: visit for visit in at_values if (visit.product.part.start or 0) == attention.part}
        found = [self._batch(sources.get(visit.run), visit) for visit in at_reader]
        self._batches = [each for each in found if each is not None]
        self.is_possible = sweep.calibration.averaged(len(self._batches) == len(found)) == 1

    def _batch(self, source: Visit | None, visit: Visit) -> _Batch | None:
        """None if this batch does not go the way that the attention was seen to."""
        heads, rows_hc = visit.product.input, self._attention.rows_hc
        attention_call = visit.attention_call.by_head(rows_hc.numel()) if visit.attention_call else None
        if (
            source is None
            or attention_call is None
            or visit.target is None
            or attention_call.values_bhsc.shape[1::2] != rows_hc.shape
        ):
            return None
        if self._attention.reader.is_plain and not (visit.run.waits_with(heads) and heads.is_contiguous()):
            return None
        inputs_ri, part = source.product.input.flatten(0, -2).to(self._values_goi), self._attention.part
        first_rc = torch.addmm(self._bias_go[part, rows_hc[0]], inputs_ri, self._values_goi[part, rows_hc[0]].mT)
        before, after = (
            order_of(attention_call.values_bhsc[:, :1], first_rc, _MISMATCH),
            order_of(attention_call.result_bhqc, heads),
        )
        if before is None or after is None:
            return None
        heads_ri = heads.flatten(0, -2).to(self._reader_oi, copy=True)
        inputs_bsi = by_sample(inputs_ri, len(attention_call.values_bhsc), before)
        error_ro = visit.target - heads_ri @ self._reader_oi.mT
        rows, weights_r = self._sweep.rows(self._attention.reader, visit, heads.shape[:-1])
        real = slice(None) if rows is None else rows
        weights_r = None if weights_r is None else weights_r[real]
        batch = _Batch(
            visit, attention_call, inputs_bsi, after, heads_ri.unflatten(1, rows_hc.shape), error_ro, real, weights_r
        )
        return batch if self._attention.values.bias is None or batch.sums_to_one() else None

    def write(self, journal: Journal) -> list[Tensor]:
        """The visits then hold the new output of the heads. The reader's bias is still to be refitted to that."""
        for head in range(len(self._attention.rows_hc)):
            self._fit(head)
        values, reader = self._attention.values, self._attention.reader
        found = [
            (values, values.weight, values.layout.weight(self._values_goi)),
            (reader, reader.weight, reader.layout.weight(self._reader_oi[None])),
        ]
        if values.bias is not None:
            found.append((values, values.bias, self._bias_go.flatten()))
        for use, tensor, new in found:
            self._sweep.write(use, tensor, finite(use, tensor, new), journal)
        for batch in self._batches:
            waiting = batch.visit.product.input
            waiting.copy_(batch.heads_rhc.reshape(waiting.shape))
        return [tensor for _, tensor, _ in found]

    def _fit(self, head: int) -> None:
        attention = self._attention
        reader, rows = attention.reader, (attention.part, attention.rows_hc[head])
        values_ci, reader_oc = self._values_goi[rows], self._reader_oi.unflatten(1, attention.rows_hc.shape)[:, head]
        moments = Moments(_layout_of_head(attention), reader.weight, gram=True, targets=True)
        for batch in self._batches:
            batch.error_ro.addmm_(batch.heads_rhc[:, head], reader_oc.mT)
            inputs_ri, target_ro = batch.attended(head, batch.inputs_bsi)[batch.real], batch.error_ro[batch.real]
            moments.add(slice(None), inputs_ri[None], target_ro[None], batch.weights_r)
        moments.finish(reader.name, distributed=self._sweep.calibration.is_distributed)
        new_ci, new_oc = fitted_head(moments, values_ci, reader_oc, self._whiten)
        if attention.values.bias is not None:
            self._bias_go[rows] += (values_ci - new_ci) @ moments.mean_gi[0]
        self._values_goi[rows] = new_ci
        reader_oc.copy_(new_oc)
        for batch in self._batches:
            batch.heads_rhc[:, head] = batch.attended(head, batch.inputs_bsi @ new_ci.mT + self._bias_go[rows])
            batch.error_ro.addmm_(batch.heads_rhc[:, head], reader_oc.mT, alpha=-1)
