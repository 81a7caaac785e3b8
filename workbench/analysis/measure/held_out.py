"""Which samples edits were fitted to, and the choice of other samples on which to measure drift."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from workbench.analysis.measure.calibration_data import Batch, calibration_of
from workbench.analysis.measure.stand_ins import (
    example_batch,
    is_placeholder,
    main_input,
    reads_plain_text,
    sampled_text,
)
from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.renumbering import numbering_of
from workbench.model.structure.tree import unwrap
from workbench.tensors.checksum import checksums

Samples = frozenset[Hashable]  # a checksum of each

_SEED = 1  # of the held-out text; the text that edits sample for themselves has another
_FEWEST_SAMPLES = 4  # on fewer, drift says more about those samples than about the model
_CHANCE_OVERLAP = 0.05  # two parts of a data set may have a few samples in common
_known: "WeakKeyDictionary[Batch, Samples]" = WeakKeyDictionary()


class DriftData(NamedTuple):
    batches: Sequence[Batch]
    source: str  # continues "on ..."
    problem: str = ""  # why there is nothing better


class _KeptSamples:
    def __init__(self) -> None:
        self.fitted: Samples = frozenset()
        self.text: tuple[Any, Batch] | None = None


def samples_of(batches: Iterable[Batch]) -> Samples:
    """Without their padding, so that a sample is recognized in another batch."""
    found: set[Hashable] = set()
    for batch in batches:
        if batch not in _known:
            _known[batch] = frozenset(_checksums(batch))
        found |= _known[batch]
    return frozenset(found)


def _checksums(batch: Batch) -> list[Hashable]:
    if (values := main_input(batch.example)) is None:
        return [hash(repr(batch.example.inputs))]
    if values.is_meta:
        return []
    rows = list(values.detach().to_dense().cpu()) if values.ndim else [values.detach().cpu()]
    real = next((mask for mask in batch.padding.masks if not values.is_nested and mask.shape == values.shape[:2]), None)
    return checksums(rows if real is None else [row[keep] for row, keep in zip(rows, real, strict=True)])


def fitted_samples(context: ModelContext) -> Samples:
    return context.attachment(_KeptSamples).fitted


def note_fitted(context: ModelContext, samples: Samples, journal: Journal) -> None:
    """Through the journal, so that it is undone with the edit."""
    kept = context.attachment(_KeptSamples)
    if not samples <= kept.fitted:
        journal.set_attribute(kept, "fitted", kept.fitted | samples)


def carry_fitted(context: ModelContext, pairs: Iterable[tuple[Batch, Batch]], journal: Journal) -> None:
    """Each pair is one batch under old and new token ids. A sample that an edit was fitted to stays known as such."""
    if fitted := fitted_samples(context):
        sums = (each for old, new in pairs for each in zip(_checksums(old), _checksums(new), strict=True))
        note_fitted(context, frozenset(new for old, new in sums if old in fitted), journal)


def overlaps(batches: Sequence[Batch], fitted: Samples) -> bool:
    return bool(fitted) and len((own := samples_of(batches)) & fitted) > _CHANCE_OVERLAP * len(own)


def drift_data(context: ModelContext, fitted: Samples) -> DriftData:
    """The best data apart from the `fitted` samples and the calibration data. Failing that, whatever there is."""
    calibration = calibration_of(context)
    if calibration and calibration.held_out:
        return DriftData(calibration.held_out, "the held-out data")
    if calibration and context.example is None:
        return DriftData(calibration.batches, "the calibration data")
    example = DriftData([example_batch(context, "Measuring drift without calibration data")], "the example inputs")
    if calibration is None and not overlaps(example.batches, fitted):
        return example
    [batch], problem = example.batches, ""
    if reads_plain_text(context.model, batch.example):
        try:
            return DriftData([_held_out_text(context)], "text sampled from the model")
        except WorkbenchError as error:
            problem = str(error)
    if calibration is None:
        return example._replace(problem=problem)
    is_real = not is_placeholder(batch.example) or is_placeholder(calibration.batches[0].example)
    if is_real and batch.samples >= _FEWEST_SAMPLES and not overlaps([batch], fitted | samples_of(calibration.batches)):
        return example
    return DriftData(calibration.batches, "the calibration data", problem)


def _held_out_text(context: ModelContext) -> Batch:
    """Sampled once, so that the figures of several edits can be compared."""
    root: Any = unwrap(context.model)
    kept, conditions = (
        context.attachment(_KeptSamples),
        (calibration_of(context), root.get_input_embeddings().weight.shape[0], numbering_of(context)),
    )
    if kept.text is None or kept.text[0] != conditions:
        kept.text = conditions, sampled_text(context.model, _SEED)
    return kept.text[1]
