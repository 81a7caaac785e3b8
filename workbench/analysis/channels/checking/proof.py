"""Proves a cut on stand-in tensors, or finds which groups break it."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from workbench.analysis.channels.analysis import Analysis, Kept, Removal
from workbench.analysis.channels.checking.reference import (
    MaskedReference,
    ReferenceRecorder,
    perturbed_constants,
    with_units_zeroed,
)
from workbench.analysis.channels.checking.trial_run import CandidateCut, Failure, SearchMemo, TrialRun
from workbench.analysis.channels.computed_weights import rescaled_gains, select
from workbench.analysis.channels.grouping import HEADS, KEY_VALUE_GROUPS, CoupledGroup
from workbench.analysis.channels.tracing.fields import Flags, survivors
from workbench.analysis.channels.tracing.trace import ForwardPass
from workbench.model.running.quick_products import quick_products
from workbench.model.running.skipped_products import for_shapes
from workbench.model.structure import size_attributes
from workbench.model.structure.layer_sizes import (
    has_stock_forward,
    is_watched,
    layer_sizes,
    needs_drop_in,
    shapes_after,
)
from workbench.model.structure.size_attributes import SizeChanges, Sizes
from workbench.tensors.comparing import relative_error, tolerance

_NOISE = frozenset({"bernoulli", "native_dropout", "rand", "randn", "rand_like", "randn_like", "uniform", "normal"})
_WHOLE_MODEL_SLACK = 30  # rounding adds up over a whole run


@dataclass
class Proof:
    kept: Kept
    sizes: dict[nn.Module, Sizes]
    error: float
    checks: list[str]


class Prover:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.runnable, self.trace = analysis, analysis.runnable, analysis.trace
        self.limit = tolerance(self.trace.dtypes, self.runnable.tensors.values())
        self.perturbed = perturbed_constants(self.runnable.tensors)
        self.memo = SearchMemo()

    def prove(self, removal: Removal) -> Proof | dict[CoupledGroup, str]:
        """A proof, or at least one group that has to be left alone, with the reason."""
        with quick_products(self.runnable.model):
            return self._prove(removal)

    def _prove(self, removal: Removal) -> Proof | dict[CoupledGroup, str]:
        gone = self.analysis.gone(removal)
        kept = self.analysis.kept(gone)
        evaluation, *others = self.trace.passes
        reference = self._reference(evaluation, removal, gone)
        if self.perturbed and not _is_finite(reference):  # some constants are meant to be, such as a zero exponent
            self.perturbed = {}
            reference = self._reference(evaluation, removal, gone)
        if not _is_finite(reference):
            is_sound = _is_finite(self._reference(evaluation, {}, self.analysis.gone({})))
            when = (
                "once these units are zeroed, so the cut cannot" if is_sound else "on the example inputs, so no cut can"
            )
            return dict.fromkeys(removal, f"the model's output is NaN {when} be checked")
        candidate = self._candidate(gone, kept)
        failures = self._try(evaluation, reference, candidate, self.limit)
        outputs = reference.outputs
        for training in others if not failures else []:
            takes_new_branch = not {call.module for call in training.calls} <= reference.calls.keys()
            reference = self._reference(training, removal, gone) if takes_new_branch else MaskedReference()
            limit = self.limit if _NOISE.isdisjoint(training.operators) else None
            run = functools.partial(self._try, training, reference, candidate, limit)
            failures = run() if limit else for_shapes(self.runnable.model, run, self.runnable.example)
        if failures:
            return {
                group: why for failure in failures for group, why in self._groups_at_fault(failure, removal).items()
            }

        checks = ["shapes"] if any(output.is_meta for output in outputs) else ["zeroing"]
        if inexact := [group for group in removal if group.inexact and checks != ["shapes"]]:
            if failed := self._unpermutable(inexact, removal, candidate, outputs):
                return dict.fromkeys(failed, "reordering its channels changes the model's output")
            checks = ["zeroing"] * (len(inexact) < len(removal)) + ["renormalised zeroing", "permutation"]
        modules = dict.fromkeys([*candidate.layer_sizes, *candidate.sizes])
        sizes = {module: candidate.sizes.get(module, {}) | candidate.layer_sizes.get(module, {}) for module in modules}
        return Proof(kept, {module: own for module, own in sizes.items() if own}, candidate.error, checks)

    def _try(
        self, record: ForwardPass, reference: MaskedReference, cut: CandidateCut, limit: float | None
    ) -> list[Failure]:
        return TrialRun(self.runnable, record, reference, cut, self.memo, limit).run()

    def _values(self) -> dict[str, Tensor]:
        """Stand-ins for one run, with fresh copies of the parameters that the model writes to."""
        own = self.runnable.tensors
        return self.perturbed | {
            name: self.perturbed.get(name, own[name]).detach().clone() for name in self.trace.overwritten
        }

    def _reference(self, record: ForwardPass, removal: Removal, gone: Flags) -> MaskedReference:
        stand_ins = with_units_zeroed(self.analysis, removal, self._values())
        return ReferenceRecorder(self.analysis, record, removal, gone).run(
            stand_ins, inexact=any(group.inexact for group in removal)
        )

    def _narrowed(self, kept: Kept) -> dict[str, Tensor]:
        values = self._values()
        gains = rescaled_gains(self.runnable.weights, kept, self.runnable.tensors | values)
        for name, axes in kept.items():
            values[name] = select(values.get(name, self.runnable.tensors[name]).detach(), axes)
        return values | gains

    def _candidate(self, gone: Flags, kept: Kept) -> CandidateCut:
        modules = [module for module in self.runnable.paths if not isinstance(module, torch.jit.ScriptModule)]
        shape_of = shapes_after(self.runnable.tensors, kept)
        candidate = CandidateCut(self._narrowed(kept), {}, size_attributes.matching_axes(modules, shape_of), {}, [])
        for module in modules:
            fixed = layer_sizes(module, shape_of)
            if changed := {name: value for name, value in fixed.items() if getattr(module, name) != value}:
                candidate.layer_sizes[module] = changed
            if needs_drop_in(module, shape_of):
                candidate.drop_ins.append(module)
            stock = has_stock_forward(module) and (fixed or not is_watched(module))
            if not stock and (changes := self._size_changes(module, gone)).changed:
                candidate.changes[module] = changes
                guessed = size_attributes.certain_updates(module, changes) | candidate.sizes.get(module, {})
                candidate.sizes[module] = {name: value for name, value in guessed.items() if name not in fixed}
        return candidate

    def _size_changes(self, module: nn.Module, gone: Flags) -> SizeChanges:
        changes, units, seen = SizeChanges(), self.analysis.units, set()
        if not (size_attributes.own_sizes(module) or any(map(size_attributes.is_settings, vars(module).values()))):
            return changes
        for record in self.trace.passes:
            for event in record.events.get(module, []):
                if (key := (id(event.fields), event.shape)) in seen:
                    continue
                seen.add(key)
                stays = survivors(event.fields, gone)
                heads = bool(stays) and any(units.head[units.of[field.flat[0]]] >= 0 for field in event.fields)
                if heads and not changes.loses_key_values:
                    groups = self.analysis.groups_in(event.fields)
                    changes.loses_key_values = any(group.kind == KEY_VALUE_GROUPS for group in groups)
                for axis, size in enumerate(event.shape):
                    changes.add(size, int(stays[axis].sum()) if axis in stays else size, heads=heads)
        return changes

    def _groups_at_fault(self, failure: Failure, removal: Removal) -> dict[CoupledGroup, str]:
        """The groups that the failing module handled last, those that it split or reshaped first."""
        events = [
            event for event in failure.record.events.get(failure.module, []) if event.position <= failure.position
        ]
        suspects: list[CoupledGroup] = []
        events.reverse()  # of two that tie, the later comes first
        for event in sorted(events, key=lambda event: (-event.position, -event.size_dependence)):
            if suspects := [group for group in self.analysis.groups_in(event.fields) if group in removal]:
                break
        path = self.runnable.paths[failure.module]
        where = f"the code of {path!r}" if path else "the model's own forward"
        if isinstance(failure.module, ParametrizationList):
            why = f"{path!r} computes a weight, and after a cut it gives the channels that stay other values"
            return dict.fromkeys(suspects or removal, f"{why} ({failure.cause})")
        reasons = {}
        for group in suspects or removal:
            assumption = "heads × head size = width" if group.kind in (HEADS, KEY_VALUE_GROUPS) else "its size"
            reasons[group] = (
                f"{where} takes {assumption} for granted, or another size that it depends on ({failure.cause})"
            )
        return reasons

    def _unpermutable(
        self, groups: list[CoupledGroup], removal: Removal, candidate: CandidateCut, outputs: list[Tensor]
    ) -> list[CoupledGroup]:
        """Those of the groups whose remaining units cannot be shuffled without changing the output."""
        units, generator = self.analysis.units, np.random.default_rng(0)
        source = np.arange(units.count)
        for group in groups:
            stays = np.setdiff1d(np.arange(group.size), removal[group])
            for number in np.unique(group.classes[stays]):
                alike = group.units[stays[group.classes[stays] == number]]
                source[alike] = generator.permutation(alike)
        kept = self.analysis.kept(self.analysis.gone(removal))
        for axis in dict.fromkeys(axis for group in groups for axis in group.members):
            if (indices := kept.get(axis.tensor, {}).get(axis.dim)) is not None:
                own = self.analysis.units_along(axis)[indices]
                # The n-th position of each unit takes the n-th position of the unit that replaces it.
                indices[np.argsort(source[own], kind="stable")] = indices[np.argsort(own, kind="stable")]
        shuffled = CandidateCut(self._narrowed(kept), candidate.layer_sizes, candidate.sizes, {}, candidate.drop_ins)
        trial_run = TrialRun(self.runnable, self.trace.passes[0], MaskedReference(), shuffled, self.memo, None)
        limit = min(self.limit * _WHOLE_MODEL_SLACK, 0.15)
        if not trial_run.run():
            pairs = zip(trial_run.outputs, outputs, strict=True)
            if all(relative_error(actual, expected) <= limit for actual, expected in pairs):
                return []
        if len(groups) == 1:
            return groups
        halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        return [group for half in halves for group in self._unpermutable(half, removal, candidate, outputs)] or groups


def _is_finite(reference: MaskedReference) -> bool:
    return not any(bool(torch.isnan(output).any()) for output in reference.outputs if not output.is_meta)
