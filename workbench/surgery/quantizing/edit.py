"""The quantize edit."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import nn

from workbench.analysis.channels.ranking import EXAMPLE, SAMPLED
from workbench.analysis.measure.calibration_data import calibrated_context
from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.grids import GRIDS
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import Callables, Data, Edit, perform
from workbench.surgery.footprint import footprint
from workbench.surgery.freezing import tie_notes
from workbench.surgery.quantizing.budget import checked_average, spread, widths_on_offer
from workbench.surgery.quantizing.planning import Plan, plan
from workbench.surgery.report import Report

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
        resolved = dataclasses.replace(
            self,
            target=context.spec(self.target),
            bits=bits,
            average_bits=None if self.average_bits is None else checked_average(self.average_bits, bits),
            group_size=None if self.group_size is None else arguments.whole_number("group_size", self.group_size, 2),
            symmetric=None if self.symmetric is None else arguments.flag("symmetric", self.symmetric),
            activations=arguments.flag("activations", self.activations),
            method=arguments.choice("method", self.method or "round", ("round",)),
        )
        vars(resolved)["_recorded"] = vars(self).get("_recorded")  # the bits that a recipe's budget gave
        return resolved

    def schemes(self, context: ModelContext, notes: list[str]) -> Plan:
        """What the resolved request gives each weight. Under a budget, that is the most that it may get."""
        selection, bits = context.select(self.target), max(self.bits) if isinstance(self.bits, Sequence) else self.bits
        return plan(context, selection, bits, self.group_size, self.symmetric, self.activations, notes)

    def _within_budget(self, context: ModelContext, notes: list[str]) -> tuple[Plan, Data]:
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
    def relied_on_inputs(cls, result: Data) -> bool:
        return bool(set(result.get("budget", {}).get("on", ())) & {EXAMPLE, SAMPLED})

    @classmethod
    def fits_to_inputs(cls, request: Data, result: Data | None) -> bool:
        return result is not None and EXAMPLE in result.get("budget", {}).get("on", ())

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        notes: list[str] = []
        tree, schemes = context.tree(), self.schemes(context, notes)
        slots = [tree.tensors[name] for name in schemes]
        for slot in slots:
            if not bool(slot.tensor.isfinite().all()):
                raise WorkbenchError(f"{slot.name!r} holds NaN or infinity, so no grid fits it. Reload it first.")
        schemes, result = self._within_budget(context, notes) if self.average_bits else (schemes, {})
        for slot in () if journal.dry_run else slots:
            grid = schemes[slot.name].fit(slot.tensor)
            journal.write(slot.tensor, grid.rounded(slot.tensor))
            journal.constrain(GRIDS, slot.tensor, grid)
        notes += tie_notes(context.select(self.target), {slot.name: slot.tensor for slot in slots}, "quantised")
        return Report(self._summary(tree, schemes), list(schemes), notes, {"expects": footprint(tree, slots), **result})

    def _summary(self, tree: Tree, schemes: Plan) -> str:
        sizes = {name: tree.tensors[name].tensor.numel() for name in schemes}
        widths = sorted({scheme.bits for scheme in schemes.values()})
        mean = sum(schemes[name].bits * size for name, size in sizes.items()) / sum(sizes.values())
        bits = f"{widths[0]} bits" if len(widths) == 1 else f"{mean:.2f} bits on average"
        layout = f"in groups of {self.group_size}" if self.group_size else "by channel"
        rounding = sum(scheme.activations for scheme in schemes.values())
        inputs = f", with int8 inputs in {counted(rounding, 'layer')}" * bool(rounding)
        return (
            f"Quantised {sum(sizes.values()):,} weights in {counted(len(sizes), 'tensor')} to {bits} {layout}{inputs}. "
            "They are still floats here: size and speed come at hand-off, with save_pretrained or export."
        )


def _checked_bits(value: object) -> int:
    if isinstance(value, bool) or value not in range(2, 9):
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
    context, edit = (
        calibrated_context(model, None, batches),
        Quantize(target, bits, group_size, symmetric, activations, method, average_bits),
    )
    return perform(edit, context, Journal(model), dry_run=dry_run)[1]
