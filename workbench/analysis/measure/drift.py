"""How far a model's outputs have moved from what they once were."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from workbench.analysis.measure.calibration_data import Batch
from workbench.analysis.measure.held_out import DriftData, Samples, drift_data, fitted_samples, overlaps
from workbench.analysis.measure.outputs import Predictions, predictions
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.renumbering import LostTokens, Numbering, TrimHistory, restated, shared_columns
from workbench.model.structure.tree import unwrap
from workbench.tensors.casting import widened

# Drift is measured after every edit, so it takes only as many batches as give this much.
_SAMPLES, _ROWS, _VALUES = 256, 1 << 13, 1 << 25


class DriftBaseline:
    """A model's outputs on data that no edit was fitted to, if there is any. Edits are about to be `fitting` others."""

    def __init__(
        self,
        context: ModelContext,
        fitting: Samples = frozenset(),
        most_batches: int | None = None,
        chosen: tuple[DriftData, Numbering] | None = None,
    ) -> None:
        """`chosen` is data to use, with the numbering of its token ids."""
        self._trims = context.attachment(TrimHistory)
        self._numbering = self._trims.numbering
        data, numbering = chosen or (drift_data(context, fitted_samples(context) | fitting), self._numbering)
        batches, self.source, self._problem = data
        self.is_first_batch = most_batches == 1 < len(batches)
        self._batches: list[Batch] = []
        self._outputs: list[list[tuple[torch.Size, int, Predictions]]] = []  # full shape, step between rows, rows
        samples = rows = values = 0
        for batch in self._with_present_ids(batches[:most_batches], numbering):
            if samples >= _SAMPLES or rows >= _ROWS or values >= _VALUES:
                break
            [made] = _run(context.model, [batch])
            self._batches.append(batch)
            self._outputs.append([])
            for each in made:
                step = math.ceil(each.rows.numel() / _VALUES) or 1
                kept = Predictions(each.rows[::step].to("cpu", copy=True), each.are_scores)
                self._outputs[-1].append((each.rows.shape, step, kept))
                rows, values = rows + len(each.rows), values + each.rows.numel()
            samples += batch.samples

    def _with_present_ids(self, batches: Sequence[Batch], numbering: Numbering) -> Sequence[Batch]:
        if numbering == (now := self._trims.numbering):
            return batches
        examples = (Example(restated(b.example.inputs, numbering, now), b.example.forward) for b in batches)
        return [dataclasses.replace(batch, example=example) for batch, example in zip(batches, examples, strict=True)]

    @property
    def has_lost_tokens(self) -> bool:
        """Whether the vocabulary has been trimmed of a token in its data."""
        try:
            self._with_present_ids(self._batches, self._numbering)
        except LostTokens:
            return True
        return False

    @property
    def measure(self) -> str:
        are_scores = any(kept.are_scores for _, _, kept in self._outputs[0])
        return "total variation distance" if are_scores else "relative error"

    def is_fitted(self, context: ModelContext, fitting: Samples = frozenset()) -> bool:
        return overlaps(self._with_present_ids(self._batches, self._numbering), fitted_samples(context) | fitting)

    def caveat(self, context: ModelContext) -> str:
        """Empty if the data is held out."""
        if not self.is_fitted(context):
            return ""
        return (
            f"An edit was fitted to {self.source}, so expect more drift on other data. To measure that, give unseen "
            f"inputs to wb.set_inputs(), or use wb.calibrate(batches, held_out=other_batches). {self._problem}"
        ).rstrip()

    def drift(self, model: nn.Module) -> float:
        """For class or token scores, the share of probability that has moved. Otherwise the relative error.

        NaN if the outputs no longer have the same shape.
        """
        moved = count = error = size = 0.0
        batches = self._with_present_ids(self._batches, self._numbering)
        for made, kept in zip(_run(model, batches), self._outputs, strict=True):
            if [len(each.rows) for each in made] != [shape[0] for shape, _, _ in kept]:
                return math.nan
            for now, (_, step, then) in zip(made, kept, strict=True):
                new = widened(now.rows[::step])
                old = then.rows.to(new)
                new, old = (new.softmax(1), old.softmax(1)) if then.are_scores else (new, old)
                if new.shape != old.shape:
                    if not (
                        columns := shared_columns(old.shape[1], new.shape[1], self._numbering, self._trims.numbering)
                    ):
                        return math.nan
                    old, new = old[:, columns[0].to(old.device)], new[:, columns[1].to(new.device)]
                    moved += (
                        (2 * len(old) - float(old.sum() + new.sum())) / 2 * then.are_scores
                    )  # of tokens that are gone
                if then.are_scores:
                    moved += float(new.sub_(old).abs_().sum()) / 2
                    count += len(old)
                else:
                    error += float((new - old).square().sum())
                    size += float(old.square().sum())
        return moved / count if count else math.sqrt(error / size) if size else math.inf if error else 0.0


def _run(model: nn.Module, batches: Sequence[Batch]) -> Iterator[list[Predictions]]:
    root = unwrap(model)
    for batch in batches:
        with quick_products(model), observing(model), batch.blamed():
            made = predictions(root, batch.example.call(root), batch.padding)
        yield made
