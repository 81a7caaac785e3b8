"""The user's own measure of a model, and the drift that stands in when there is none."""

import numbers
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from workbench.analysis.measure.drift import DriftBaseline
from workbench.analysis.measure.held_out import Samples
from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import percent
from workbench.model.running.context import ModelContext, structure_signature
from workbench.model.running.observing import observing
from workbench.model.running.renumbering import Numbering, TrimHistory, are_alike
from workbench.tensors.checksum import checksums

DRIFT, FITTED_DRIFT = DRIFTS = "drift", "drift on fitted data"


@dataclass(frozen=True, eq=False)
class Metric:
    function: Callable[[Any], Any]
    name: str
    higher_is_better: bool | None = None  # None if the user did not say
    numbering: Numbering = ()  # that of the token ids in its data, which are out of our reach
    trims: TrimHistory = field(default_factory=TrimHistory)  # the model's, as they come and go

    @property
    def has_other_ids(self) -> bool:
        return not are_alike(self.numbering, self.trims.numbering)

    def __call__(self, model: nn.Module, within: AbstractContextManager[object] | None = None) -> float:
        """The function runs in eval mode with no gradients, and whatever it does to modes and buffers is put back."""
        if self.has_other_ids:
            raise WorkbenchError(
                f"The token ids have changed since the metric {self.name!r} was set, so its data would be read as "
                "other words. Encode that with the tokenizer that matches the model now, and call wb.set_metric again."
            )
        try:
            with observing(model), within or nullcontext():
                value = self.function(model)
        except Exception as error:
            raise WorkbenchError(f"The metric {self.name!r} fails ({describe_error(error)}).") from error
        if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise WorkbenchError(f"The metric {self.name!r} must return one number, not a {type(value).__name__}.")
        return float(value)


class _KeptMetric:
    metric: Metric | None = None


def metric_of(context: ModelContext) -> Metric | None:
    return context.attachment(_KeptMetric).metric


def set_metric(context: ModelContext, metric: Metric | None) -> None:
    context.attachment(_KeptMetric).metric = metric


def metric_or_drift(context: ModelContext, fitting: Samples) -> Metric:
    """The user's metric, or else the drift from the model as it is now, for edits that are `fitting` those samples."""
    if (metric := metric_of(context)) is not None:
        return metric
    baseline = DriftBaseline(context, fitting)
    name = FITTED_DRIFT if baseline.is_fitted(context, fitting) else DRIFT
    return Metric(baseline.drift, name, higher_is_better=False)


def fingerprint(context: ModelContext) -> Hashable:
    """It changes whenever a layer or a value of the model does."""
    tree = context.tree()
    return hash((structure_signature(tree), *checksums([slots[0].tensor for slots in tree.aliases.values()])))


def value_text(name: str, value: float, *, signed: bool = False) -> str:
    if value != value:
        return "–"
    text = (
        percent(abs(value), 1) if name in DRIFTS else f"{abs(value):,.0f}" if abs(value) >= 1e3 else f"{abs(value):.4g}"
    )
    return ("−" if value < 0 else "+" if signed else "") + text
