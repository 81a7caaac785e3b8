"""The quantize edit."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Self

from torch import nn

from workbench.analysis.channels.ranking import EXAMPLE, SAMPLED
from workbench.analysis.measure.calibration_data import calibrated_context, calibration_of, require_calibration
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.grid import Scheme
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Slot, Tree
from workbench.model.structure.weights import Axes
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.footprint import footprint
from workbench.surgery.freezing import tie_notes
from workbench.surgery.library_saving import follow_int8_inputs
from workbench.surgery.quantizing.budget import checked_average, spread, widths_on_offer
from workbench.surgery.quantizing.damage import CALIBRATION
from workbench.surgery.quantizing.deferred import Rounded, require_finite
from workbench.surgery.quantizing.planning import Schemes, plan
from workbench.surgery.quantizing.rounding import is_table, round_in_order, round_to_nearest
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.deferred import deferred_of

Bits = int | Mapping[str, int] | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Quantize(Edit):
    kind = "quantize"
    is_lossy = True
    target: Target | None = None
    bits: Bits = 8
    group_size: int | None = None
    symmetric: bool | None = None
    activations: bool = False
    method: str | None = None
    average_bits: float | None = None

    def resolve(self, context: ModelContext) -> Self:
        if isinstance(self.bits, Mapping) and self.bits and all(isinstance(part, str) for part in self.bits):
            bits: Bits = {part: _checked_bits(count) for part, count in self.bits.items()}
        elif isinstance(self.bits, list | tuple | range) and self.bits and self.average_bits is not None:
            bits = sorted({_checked_bits(count) for count in self.bits})
        else:
            bits = _checked_bits(self.bits)
        method = ("gptq" if calibration_of(context) else "round") if self.method is None else self.method
        resolved = dataclasses.replace(
            self,
            target=context.spec(self.target),
            bits=bits,
            average_bits=None if self.average_bits is None else checked_average(self.average_bits, bits),
            group_size=None if self.group_size is None else arguments.whole_number("group_size", self.group_size, 2),
            symmetric=None if self.symmetric is None else arguments.flag("symmetric", self.symmetric),
            activations=arguments.flag("activations", self.activations),
            method=arguments.choice("method", method, ("round", "gptq")),
        )
        vars(resolved)["_recorded"] = vars(self).get("_recorded")  # the bits that a recipe's budget gave
        return resolved

    def schemes(self, context: ModelContext, notes: list[str]) -> Schemes:
        """What the resolved request gives each weight. Under a budget, that is the most that it may get."""
        selection, bits = context.select(self.target), max(self.bits) if isinstance(self.bits, Sequence) else self.bits
        return plan(context, selection, bits, self.group_size, self.symmetric, self.activations, notes)

    def _within_budget(self, context: ModelContext, notes: list[str]) -> tuple[Schemes, Data]:
        assert self.average_bits is not None
        assert not isinstance(self.bits, Mapping)
        plans = {n: dataclasses.replace(self, bits=n).schemes(context, []) for n in widths_on_offer(self.bits)}
        budget = spread(context, plans, self.average_bits, vars(self).get("_recorded"), notes)
        return {name: plans[count][name] for name, count in budget["bits"].items()}, {"budget": budget}

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        edit = super().from_step(request, result, callables)
        vars(edit)["_recorded"] = result.get("budget")
        return edit

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        """A script calibrates only for GPTQ, so without that it gets the bits that the calibration data led to."""
        if CALIBRATION in result.get("budget", {}).get("on", ()) and not cls.needs_calibration(request):
            request = {**request, "bits": result["budget"]["bits"], "average_bits": None}
        return super().code(request, result)

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return bool(set(result.get("budget", {}).get("on", ())) & {EXAMPLE, SAMPLED})

    @classmethod
    def fits_to_inputs(cls, request: Data, result: Data | None) -> bool:
        return result is not None and EXAMPLE in result.get("budget", {}).get("on", ())

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        notes: list[str] = []
        tree, schemes = context.tree(), self.schemes(context, notes)
        slots = {name: tree.tensors[name] for name in schemes}
        present = {name: slot for name, slot in slots.items() if not slot.tensor.is_meta}
        for name, slot in present.items():
            require_finite(name, slot.tensor)
        calibration = require_calibration(context, "method='gptq'") if self.method == "gptq" else None
        schemes, result = self._within_budget(context, notes) if self.average_bits else (schemes, {})
        notes += _earlier_edits(slots, schemes, journal)
        notes += tie_notes(context.select(self.target), {name: s.tensor for name, s in slots.items()}, "quantized")
        for name, slot in slots.items():
            if later := deferred_of(slot.tensor):
                journal.defer(slot.tensor, Rounded(name, later, schemes[name]))
        if not journal.dry_run and calibration:
            round_in_order(present, schemes, calibration, journal, notes)
        elif not journal.dry_run:
            round_to_nearest(present, schemes, journal)
        follow_int8_inputs(tree, journal)
        result |= {"expects": footprint(tree, slots.values()), "schemes": _recorded(schemes)}
        by_gptq = self.method == "gptq" and not all(is_table(slot, journal) for slot in slots.values())
        return Report(self._summary(tree, schemes, by_gptq), list(schemes), notes, result)

    @classmethod
    def needs_calibration(cls, request: Data) -> bool:
        return request.get("method") == "gptq"

    @classmethod
    def why_not_streamed(cls, request: Data) -> str:
        if cls.needs_calibration(request):
            return "GPTQ runs the model on data, so it cannot be streamed. Use method='round', or apply it in memory."
        return ""

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        found = stream.expected(result)
        for entry in result["schemes"]:
            size = entry["group_size"] and arguments.whole_number("group_size", entry["group_size"], 2)
            symmetric, activations = (arguments.flag(key, entry[key]) for key in ("symmetric", "activations"))
            scheme = Scheme(_checked_bits(entry["bits"]), size, symmetric, Axes(*entry["axes"]), activations)
            for name in (name for name in entry["weights"] if name in found):
                stream.tensors |= dict.fromkeys(found[name], Rounded(name, stream.tensors[found[name][0]], scheme))

    def _summary(self, tree: Tree, schemes: Schemes, by_gptq: bool) -> str:
        sizes = {name: tree.tensors[name].tensor.numel() for name in schemes}
        widths = sorted({scheme.bits for scheme in schemes.values()})
        mean = sum(schemes[name].bits * size for name, size in sizes.items()) / sum(sizes.values())
        bits = f"{widths[0]} bits" if len(widths) == 1 else f"{mean:.2f} bits on average"
        layout = f"in groups of {self.group_size}" if self.group_size else "by channel"
        rounding = sum(scheme.activations for scheme in schemes.values())
        inputs = f", with int8 inputs in {counted(rounding, 'layer')}" * bool(rounding)
        return (
            f"Quantized {sum(sizes.values()):,} weights in {counted(len(sizes), 'tensor')} to {bits} {layout}{inputs}"
            f"{', by GPTQ' * by_gptq}. "
            "They are still floats here: size and speed come at hand-off, with save_pretrained or export."
        )


def _recorded(schemes: Schemes) -> list[Data]:
    """Each scheme once, with the weights that have it."""
    distinct = dict.fromkeys(schemes.values())
    return [{**each._asdict(), "weights": [name for name in schemes if schemes[name] == each]} for each in distinct]


def _earlier_edits(slots: Mapping[str, Slot], schemes: Schemes, journal: Journal) -> list[str]:
    notes, grids = [], {name: grid for name, slot in slots.items() if (grid := journal.grid(slot.tensor))}
    if again := [name for name, grid in grids.items() if grid.scheme != schemes[name]]:
        notes.append(f"{quoted(again)} had been quantized, and the errors add up. Undo that first for a better result.")
    if adapted := [
        name for name, slot in slots.items() if any(not x.rounds for x in adapters_of(slot.module).values())
    ]:
        notes.append(f"The LoRA of {quoted(adapted)} stays in floats and cannot merge. For hand-off, merge it first.")
    return notes


def _checked_bits(value: object) -> int:
    if not isinstance(value, Real) or value not in range(2, 9):
        raise WorkbenchError(f"bits must be a whole number from 2 to 8, or a dict of those by layer, not {value!r}.")
    return arguments.whole_number("bits", value)


def quantize(
    model: nn.Module,
    target: Target | None = None,
    bits: Bits = 8,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    activations: bool = False,
    method: str | None = None,
    average_bits: float | None = None,
    batches: Iterable[Any] | None = None,
    dry_run: bool = False,
) -> Report:
    """Round the target's weights to an integer grid, and keep them on it in training. See `Workbench.quantize`.

    With `batches`, as `Workbench.calibrate` takes them, it uses GPTQ.
    """
    edit = Quantize(target, bits, group_size, symmetric, activations, method, average_bits)
    return perform_in(edit, calibrated_context(model, None, batches), dry_run=dry_run, reversible=True)
