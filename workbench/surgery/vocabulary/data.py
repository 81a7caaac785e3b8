"""The token ids in example inputs and calibration data: where they are, and renumbering them with the model."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from workbench.analysis.measure.calibration_data import Batch, Calibration, calibration_of, set_calibration
from workbench.analysis.measure.held_out import carry_fitted
from workbench.analysis.measure.stand_ins import example_batch
from workbench.model.journal import Journal
from workbench.model.journal.changes import SetAttribute
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.renumbering import LostTokens, Renumbering, TrimHistory, id_tensors, is_integral
from workbench.model.running.token_ids import token_inputs
from workbench.surgery.vocabulary.tables import TokenTables
from workbench.tensors.batches import named_tensors
from workbench.tensors.ranks import from_all_ranks

_LABELS = re.compile(r"(^|[._])(labels?|targets?)(_ids)?$|^\d+$")


def batches_of(context: ModelContext) -> Iterator[tuple[str, Batch]]:
    """Each with what to call it."""
    if context.example is not None:
        yield "the example inputs", example_batch(context, "")
    if (calibration := calibration_of(context)) is not None:
        yield from (("the calibration data", batch) for batch in calibration.batches)
        yield from (("the held-out data", batch) for batch in calibration.held_out)


def id_names(context: ModelContext, tables: TokenTables) -> tuple[frozenset[str], frozenset[str]]:
    """The names of the tensors with token ids in the model's inputs, and in whole batches. Runs of each form tell."""
    calibration, keys = calibration_of(context), tables.keys
    forms = {_form(batch): batch for _, batch in batches_of(context)}
    inputs: dict[str, bool] = {}
    for example in {form: batch.example for (form, _), batch in forms.items()}.values():
        inputs |= token_inputs(tables.tree, example, keys)
    # For data of a form that has not been seen, or a model that cannot run.
    usual = ["input_ids", "decoder_input_ids", *["labels"] * tables.has_head, *["", "0"] * (not inputs)]
    whole = dict.fromkeys(usual, True) | {name: is_ids for name, is_ids in inputs.items() if not name.isdigit()}
    inputs = dict.fromkeys(usual, True) | inputs
    names = frozenset(name for name, is_ids in inputs.items() if is_ids)
    for batch in forms.values():
        ids, seen = id_tensors(batch.example.inputs, names), {}
        others = [each for _, each in named_tensors(batch.example.inputs) if all(each is not one for one in ids)]
        if calibration and calibration.loss and batch.whole is not batch.example.inputs:
            seen = token_inputs(tables.tree, Example(batch.whole, calibration.loss), keys)
        for name, tensor in named_tensors(batch.whole):
            if is_integral(tensor) and not whole.get(name):
                is_label = tables.has_head and bool(_LABELS.search(name)) and any(e.shape == tensor.shape for e in ids)
                is_label = is_label and not any(_same(tensor, each) for each in others)
                whole[name] = seen.get(name) or is_label or any(_same(tensor, each) for each in ids)
    if not any(batch.example.forward for batch in forms.values()):
        places = _places(tables.tree.root.module, names)
        # Only a batch's first place is known: labels follow the inputs.
        inputs, whole = dict.fromkeys(places, True) | inputs, dict.fromkeys(places & {"", "0"}, True) | whole
    return frozenset(filter(inputs.get, inputs)), frozenset(filter(whole.get, whole))


def _places(model: nn.Module, names: frozenset[str]) -> set[str]:
    """Every way to pass these arguments, since later data may come by keyword, by position or as a bare tensor."""
    try:
        arguments = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return set()
    positional = [each.name for each in arguments if each.kind == each.POSITIONAL_OR_KEYWORD]
    ways = ({name, str(at), *[""] * (at == 0)} for at, name in enumerate(positional))
    return {name for way in ways if way & names for name in way}


def _form(batch: Batch) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(name for name, _ in named_tensors(each)) for each in (batch.example.inputs, batch.whole))


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or (not first.is_meta and torch.equal(first.cpu(), second.cpu()))


def tokens_in_data(context: ModelContext, names: tuple[frozenset[str], ...], size: int) -> dict[str, set[int]]:
    found: dict[str, set[int]] = {}
    for label, batch in batches_of(context):
        for ids in (*id_tensors(batch.example.inputs, names[0]), *id_tensors(batch.whole, names[1])):
            values = [] if ids.is_meta else ids.long().unique().tolist()
            found.setdefault(label, set()).update(index for index in values if 0 <= index < size)
    if (calibration := calibration_of(context)) is not None and calibration.is_distributed:
        ranks = from_all_ranks(found)
        found = {label: set().union(*(each.get(label, ()) for each in ranks)) for rank in ranks for label in rank}
    return found


def renumber_data(context: ModelContext, step: Renumbering, journal: Journal) -> None:
    before, history = [batch for _, batch in batches_of(context)], context.attachment(TrimHistory)

    def example(old: Example, back: bool) -> Example:
        new = dataclasses.replace(old, inputs=step.batch(old.inputs, back=back))
        history.origins[new] = history.origins.get(old, old)
        return new

    def batch(old: Batch, back: bool) -> Batch:
        whole = step.batch(old.whole, back=back, whole=True)
        return dataclasses.replace(old, example=example(old.example, back), whole=whole)

    def calibration(old: Calibration, back: bool) -> Calibration:
        batches, held_out = (tuple(batch(each, back) for each in part) for part in (old.batches, old.held_out))
        return dataclasses.replace(old, batches=batches, held_out=held_out)

    journal.record(_Renumbered(context, "example", example))
    journal.record(_Renumbered(_CalibrationOf(context), "calibration", calibration))
    journal.set_attribute(history, "numbering", (*history.numbering, step))
    carry_fitted(context, zip(before, (each for _, each in batches_of(context)), strict=True), journal)


class _Renumbered(SetAttribute):
    """Data that the user has set since is renumbered too, on undo and on redo, and not lost."""

    def __init__(self, owner: object, name: str, renumber: Callable[[Any, bool], Any]) -> None:
        super().__init__(owner, name, None)
        self._renumber, self._applied = renumber, False
        self._placed: Any = self  # nothing yet

    def swap(self) -> None:
        if (current := getattr(self.owner, self.name)) is not self._placed:
            with suppress(LostTokens):  # a redo then brings back the data that the edit was made with
                self.other = current and self._renumber(current, self._applied)
        self._placed, self._applied = self.other, not self._applied
        super().swap()


@dataclasses.dataclass
class _CalibrationOf:
    context: ModelContext

    @property
    def calibration(self) -> Calibration | None:
        return calibration_of(self.context)

    @calibration.setter
    def calibration(self, value: Calibration | None) -> None:
        set_calibration(self.context, value)
