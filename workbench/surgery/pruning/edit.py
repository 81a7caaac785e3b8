"""The prune edit."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from workbench.analysis.measure.calibration_data import Loss, calibrated_context, require_calibration
from workbench.analysis.solvers.patterns import Pattern
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted, percent
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Slot
from workbench.model.structure.weights import Axes
from workbench.surgery.edit import Callables, Data, Edit, perform_in
from workbench.surgery.footprint import footprint
from workbench.surgery.freezing import tie_notes
from workbench.surgery.pruning.calibrated import prune_in_order
from workbench.surgery.pruning.choosing import choose, zeros_after
from workbench.surgery.pruning.deferred import plan_pruning, prune_later
from workbench.surgery.pruning.gradient_scores import gradient_scores
from workbench.surgery.pruning.methods import METHODS, FromGradients, FromInputs, FromWeights, Weight
from workbench.surgery.pruning.sharded import choose_sharded
from workbench.surgery.pruning.weight_norm import as_computed, as_plain_layers, gains_after, gains_of
from workbench.surgery.pruning.weights import as_recorded, axes_of, depends_on_run, weights_to_prune
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream
from workbench.tensors.bitmask import BitMask, marked_values
from workbench.tensors.shards import is_sharded, local


@dataclasses.dataclass(frozen=True, eq=False)
class Prune(Edit):
    kind = "prune"
    is_lossy = True
    target: Target | None = None
    amount: float | None = None
    method: str = "magnitude"
    scope: str = "layer"
    pattern: str | tuple[int, int] | None = None
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        checked, target = self.checked(), context.spec(self.target)
        if "_recorded" in vars(self):
            target = as_recorded(context.select(target), vars(self)["_recorded"])
        return dataclasses.replace(checked, target=target)

    def checked(self) -> Self:
        """With every option but the target resolved, which needs no model."""
        arguments.choice("method", self.method, METHODS)
        arguments.choice("scope", self.scope, ("layer", "global"))
        pattern = Pattern.parse(self.pattern)
        amount = None if self.amount is None else arguments.share("amount", self.amount)
        if pattern and pattern.kept:
            implied = 1 - pattern.kept / pattern.inputs
            if amount is not None and not math.isclose(amount, implied, abs_tol=0.005):
                raise WorkbenchError(
                    f"The pattern '{pattern}' zeroes {percent(implied)}, not {percent(amount)}. Leave out amount."
                )
            amount = implied
        if amount is None:
            raise WorkbenchError("Say how much to prune, as in amount=0.5 for half, or give pattern='2:4'.")
        return dataclasses.replace(
            self,
            amount=amount,
            pattern=str(pattern) if pattern else None,
            seed=arguments.seed_or_new(self.seed) if self.method == "random" else None,
        )

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        assert self.amount is not None
        notes: list[str] = []
        selection, pattern = context.select(self.target), Pattern.parse(self.pattern)
        targeted = weights_to_prune(selection, notes)
        axes = axes_of(selection, targeted, pattern)
        slots = _fitting([slot for slot in targeted if slot.tensor.numel()], axes, pattern, notes)
        result: Data = {"expects": footprint(selection._tree, slots)}
        result["axes"] = {slot.name: axes[slot.name] for slot in slots if axes[slot.name] != Axes()}
        if depends_on_run(selection, targeted):
            result["from_run"] = True
        if any(slot.tensor.is_meta for slot in slots):
            return Report(plan_pruning(slots, axes, self.request(), journal), [s.name for s in slots], notes, result)
        weights = [_weight(slot, journal.mask(slot.tensor), axes[slot.name]) for slot in slots]
        together = self.scope == "global" and not (pattern and pattern.kept)
        gains = gains_of(selection, slots)
        is_old = "_recorded" in vars(self)  # the first release ranked `v`, and left `g`
        if any(is_sharded(slot.tensor) for slot in slots):
            masks, zeros, threshold = choose_sharded(
                weights, self.method, self.amount, pattern, together, self.seed or 0
            )
        else:
            ranked = weights if is_old else [as_computed(weight, gains) for weight in weights]
            refits = isinstance(METHODS[self.method], FromInputs) and not is_old
            with as_plain_layers(selection._weights, gains if refits else {}, journal):
                masks, zeros, threshold = self._choose(context, slots, ranked, together, journal, notes)

        rescaled = gains_after(slots, masks, gains)
        changed = {}
        for slot, weight, mask in zip(slots, weights, masks, strict=True):
            if mask != weight.mask and mask.count():
                journal.set_mask(slot.tensor, mask)
                changed[slot.name] = slot.tensor
            elif local(weight.values).data_ptr() != local(slot.tensor).data_ptr():
                changed[slot.name] = slot.tensor
        notes += tie_notes(selection, changed, "pruned") + self._warnings(slots, zeros, together)
        report = Report(self._summary(slots, zeros, len(changed)), list(changed), notes)
        report.result = {"zeros": {slot.name: count for slot, count in zip(slots, zeros, strict=True)}, **result}
        if together and threshold is not None and self.method == "magnitude":
            report.result["threshold"] = threshold
        if rescaled and not is_old:
            report.result["rescaled"] = list(rescaled)
            report.notes.append(f"Rescaled {quoted(rescaled)}, so that the weights that stay keep their values.")
            for name, values in () if journal.dry_run else rescaled.items():
                journal.write(selection._tree.tensors[name].tensor, values)
        if not journal.dry_run:
            journal.zero([slot.tensor for slot in slots], masks)
        return report

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        edit = super().from_step(request, result, callables)
        if "axes" not in result and "expects" in result:
            vars(edit)["_recorded"] = list(result["expects"].get("shapes", ()))
        return edit

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return bool(result.get("from_run"))

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        if result.get("rescaled"):
            raise WorkbenchError(
                f"It cannot be streamed, as it rescales {quoted(result['rescaled'])} for their norm. Apply it in "
                "memory, or leave those layers out of the target."
            )
        names = stream.expected(result)
        # The first release listed only the weights that are (inputs, outputs).
        axes = result.get("axes") or dict.fromkeys(result["expects"].get("transposed", ()), (0, 1))
        pruned = prune_later(
            {name: stream.tensors[each[0]] for name, each in names.items()},
            {name: Axes(*axes.get(name, ())) for name in names},
            cls.from_step(request, result, {}).checked().request(),
        )
        for name, tensor in pruned.items():
            stream.tensors |= dict.fromkeys(names[name], tensor)

    def _choose(
        self,
        context: ModelContext,
        slots: list[Slot],
        weights: list[Weight],
        together: bool,
        journal: Journal,
        notes: list[str],
    ) -> tuple[list[BitMask], list[int], float | None]:
        assert self.amount is not None
        pattern = Pattern.parse(self.pattern)
        method, fitted = METHODS[self.method], {}
        if isinstance(method, FromInputs):
            calibration = require_calibration(context, f"Pruning with method={self.method!r}")
            fitted = prune_in_order(slots, method, self.amount, pattern, together, calibration, journal, notes)
        rest = [weight for weight in weights if weight.name not in fitted]
        scores, threshold = self._scores(context, slots, rest, together, notes), None
        chosen: dict[str, tuple[BitMask, int]] = {name: (mask, mask.count()) for name, mask in fitted.items()}
        for group in [rest] if together and rest else [[weight] for weight in rest]:
            found, threshold = choose(group, [next(scores) for _ in group], self.amount, pattern)
            counts = [mask.count() for mask in found] if threshold else list(map(zeros_after, group, found))
            chosen |= {weight.name: (mask, count) for weight, mask, count in zip(group, found, counts, strict=True)}
        return [chosen[slot.name][0] for slot in slots], [chosen[slot.name][1] for slot in slots], threshold

    def _scores(
        self, context: ModelContext, slots: list[Slot], weights: list[Weight], together: bool, notes: list[str]
    ) -> Iterator[Tensor]:
        method = METHODS[self.method]
        if isinstance(method, FromGradients):
            calibration = require_calibration(context, f"Pruning with method={self.method!r}")
            return gradient_scores(context.model, slots, weights, method, calibration, notes, at_once=together)
        if isinstance(method, FromWeights):
            return (method.score(weight, self.seed or 0) for weight in weights)
        return (weight.values for weight in weights)  # those that calibration did not reach

    @classmethod
    def needs_calibration(cls, request: dict[str, Any]) -> bool:
        return isinstance(METHODS.get(request.get("method", "")), FromInputs | FromGradients)

    def _summary(self, slots: list[Slot], zeros: list[int], changed: int) -> str:
        size = sum(slot.tensor.numel() for slot in slots)
        state = f"{sum(zeros):,} of {size:,} weights ({percent(sum(zeros) / size, 1)})"
        if not changed:
            return f"Nothing changed: {state} are zero already, and the amount is the total share of zeros."
        return f"Pruned {counted(changed, 'tensor')}: {state} are now zero. Shapes and speed stay the same."

    def _warnings(self, slots: list[Slot], zeros: list[int], together: bool) -> list[str]:
        assert self.amount is not None
        shares = {slot.name: count / slot.tensor.numel() for slot, count in zip(slots, zeros, strict=True)}
        notes = []
        if empty := [name for name, share in shares.items() if share == 1]:
            notes.append(f"Every weight of {quoted(empty)} is zero, so no signal passes there.")
        over = [s.name for s in slots if shares[s.name] > self.amount + max(0.01, 1 / s.tensor.numel())]
        if over and not together:
            notes.append(f"There are more zeros than {percent(self.amount)} in {quoted(over)}: earlier zeros stay.")
        return notes


def prune(
    model: nn.Module,
    target: Target | None = None,
    amount: float | None = None,
    *,
    method: str = "magnitude",
    scope: str = "layer",
    pattern: str | tuple[int, int] | None = None,
    seed: int | None = None,
    batches: Iterable[Any] | None = None,
    loss: Loss | None = None,
    dry_run: bool = False,
) -> Report:
    """Zero the share `amount` of the target's weights, and keep them zero in training. See `Workbench.prune`.

    A calibrated method needs `batches`, and "taylor" and "fisher" also `loss`, as `Workbench.calibrate` takes them.
    """
    context = calibrated_context(model, None, batches, loss)
    return perform_in(Prune(target, amount, method, scope, pattern, seed), context, dry_run=dry_run)


def _fitting(slots: list[Slot], axes: dict[str, Axes], pattern: Pattern | None, notes: list[str]) -> list[Slot]:
    fitting = [s for s in slots if pattern is None or pattern.fits(s.tensor.shape, axes[s.name])]
    left = {s.name for s in slots} - {s.name for s in fitting}
    if not fitting:
        why = f"the pattern '{pattern}' does not divide the shape of {quoted(sorted(left))}" if left else "it is empty"
        raise WorkbenchError(f"The target cannot be pruned: {why}.")
    if left:
        notes.append(f"Left out {quoted(sorted(left))}: the pattern '{pattern}' does not divide the shape.")
    return fitting


def _weight(slot: Slot, mask: BitMask | None, axes: Axes) -> Weight:
    values = slot.tensor.detach()
    if mask is not None and not is_sharded(values) and len(marked_values([values], [mask])[0][1]):
        values = values.where(~mask.dense(values.device), values.new_zeros(()))  # others were loaded under the mask
    return Weight(slot.name, values, mask, axes)
