"""What differs between two sets of weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from workbench.checkpoints.common_layout import in_common_layout
from workbench.checkpoints.companions.adapters import LORA
from workbench.checkpoints.companions.combining import combined, unwrapped
from workbench.checkpoints.companions.group import Group, form_of
from workbench.checkpoints.delta import Delta, fingerprint, measure_delta
from workbench.checkpoints.ordering import depth_guess, keeps_order
from workbench.checkpoints.reader import CheckpointReader, Source, read_checkpoint, weights_of
from workbench.checkpoints.renaming import find_renaming
from workbench.checkpoints.rule_summary import summarize
from workbench.checkpoints.rules import Rules, apply_rules, as_rules
from workbench.checkpoints.stored import StoredTensor

DiffStatus = Literal["added", "removed", "renamed", "reshaped", "changed", "unchanged", "unreadable"]
_Tensors = dict[str, StoredTensor]
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PROBE_COSINE = 0.5  # unrelated weights are near 0, and fine-tuned ones near 1


@dataclass(frozen=True)
class TensorDiff:
    name: str
    old_name: str | None
    before: StoredTensor | None
    after: StoredTensor | None
    change: Delta | None  # only when the shapes agree, and both have values
    same_codes: bool | None = None  # for two weights that are packed alike, in a layout that we cannot decode

    @property
    def problem(self) -> str | None:
        problems = (side.problem for side in (self.before, self.after) if side and self.same_codes is None)
        return next(filter(None, problems), None)

    @property
    def status(self) -> DiffStatus:
        """A renamed tensor whose values also differ counts as changed or reshaped."""
        if self.before is None or self.after is None:
            return "added" if self.before is None else "removed"
        if self.problem:
            return "unreadable"
        if self.change is None and self.same_codes is None:
            return "reshaped"
        differs = self.change.differing if self.change else not self.same_codes
        if differs or form_of(self.before) != form_of(self.after):
            return "changed"
        return "unchanged" if self.old_name is None else "renamed"

    @property
    def layer(self) -> str:
        return self.name[: max(self.name.rfind("."), self.name.rfind("/"), 0)] or self.name

    @property
    def is_statistic(self) -> bool:
        """True for a norm layer's counter and running statistics, which move even when nothing is trained."""
        return self.name.endswith(_STATISTICS)

    @property
    def is_learned(self) -> bool:
        tensor = self.after or self.before
        numeric = tensor is not None and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
        return numeric and not self.is_statistic

    @property
    def share_of_layer(self) -> Delta | None:
        """What it adds to its layer's change. Running statistics add only their NaN and Inf."""
        change = self.change
        if change is None or self.is_learned:
            return change
        broken = Delta(
            differing=change.newly_nonfinite, newly_nonfinite=change.newly_nonfinite, still_nan=change.still_nan
        )
        return None if broken == Delta() else broken

    def record(self) -> dict[str, Any]:
        before, after, change = self.before, self.after, self.change
        return {
            "name": self.name,
            "status": self.status,
            "old_name": self.old_name,
            "shape_before": before and before.shape,
            "shape_after": after and after.shape,
            "dtype_before": before and form_of(before),
            "dtype_after": after and form_of(after),
            "relative_change": change and change.relative,
            "cosine": change and change.cosine,
            "max_change": change and change.largest_step,
            "mask_change": change and change.mask_change,
            "newly_zero": change and change.newly_zero,
            "no_longer_zero": change and change.no_longer_zero,
            "newly_nonfinite": change and change.newly_nonfinite,
        }


class Comparison:
    """How `b` differs from `a`. `workbench.Diff` adds the table, plot and tree."""

    _sources: tuple[Source, Source]  # files as they were opened, and all else as it was given
    _options: dict[str, Any]

    def __init__(
        self, first: CheckpointReader, second: CheckpointReader, entries: list[TensorDiff], rules: dict[str, str]
    ) -> None:
        self.a, self.b, self.rules = _title(first, second), _title(second, first), rules
        self.is_ema = first.is_ema, second.is_ema
        self.notes = [f"{side.name}: {side.ema_note}" for side in (first, second) if side.ema_note]
        self._entries = entries
        self.added, self.removed = self._named("added"), self._named("removed")
        self.reshaped, self.changed = self._named("reshaped"), self._named("changed")
        self.unchanged = self._named("unchanged", "renamed")
        self.unreadable = {entry.name: problem for entry in entries if (problem := entry.problem)}
        self.renamed = {entry.old_name: entry.name for entry in entries if entry.old_name is not None}

    def _named(self, *statuses: DiffStatus) -> list[str]:
        return [entry.name for entry in self._entries if entry.status in statuses]

    @property
    def identical(self) -> bool:
        """Whether the names, shapes, dtypes and values were all compared, and are the same."""
        return len(self.unchanged) == len(self._entries) and not self.renamed

    def _layer_changes(self) -> dict[str, Delta]:
        """The change of each layer's learned tensors, in order of depth."""
        layers: dict[str, Delta] = defaultdict(Delta)
        for entry in self._entries:
            if (change := entry.share_of_layer) is not None:
                layers[entry.layer] += change
        return dict(layers)

    def most_moved(self, count: int = 10) -> dict[str, float]:
        """The layers whose learned tensors changed most, relative to their size."""
        moved = [(name, change.relative) for name, change in self._layer_changes().items() if change.differing]
        return dict(sorted(moved, key=lambda item: -item[1])[:count])


def compare(a: Source, b: Source, *, ema: bool = False, rename: Rules | None = None) -> Comparison:
    first, second = read_checkpoint(a, ema=ema), read_checkpoint(b, ema=ema)
    stored = _comparable(first, second)
    ruled = apply_rules(as_rules(rename), stored, first.name)
    layout = in_common_layout(first, {ruled[name]: stored[name] for name in stored}, second, _comparable(second, first))
    # What only the rules renamed is still shown under its name in `a`.
    unruled = {goal: name for name, goal in ruled.items() if layout.old.sources.get(goal) == [goal]}
    goals = {unruled.get(goal, goal): goal for goal in layout.old.tensors}
    old, new = {name: layout.old.tensors[goal] for name, goal in goals.items()}, layout.new.tensors
    pairs = pair_tensors(old, new, goals)
    origins = {after: before for before, after in pairs.items()}
    measured: dict[Hashable, Delta] = {}

    def entry(name: str) -> TensorDiff:
        if name not in origins:
            return TensorDiff(name, None, None, new[name], None)
        before, after = old[origins[name]], new[name]
        old_name = None if origins[name] == name else origins[name]
        if before.problem or after.problem:
            return TensorDiff(name, old_name, before, after, None, _same_codes(before, after))
        key = before.view, after.view  # tied tensors are read once
        if before.shape == after.shape and key not in measured:
            measured[key] = measure_delta(before, after)
        return TensorDiff(name, old_name, before, after, measured.get(key))

    entries = [entry(name) for name in _by_depth(first, second, (pairs[name] for name in old if name in pairs), new)]
    entries += [TensorDiff(name, None, old[name], None, None) for name in old if name not in pairs]
    comparison = Comparison(first, second, entries, summarize(pairs, (name for name in old if name not in pairs)))
    comparison.notes += layout.notes
    comparison._sources = first if first.files else a, second if second.files else b
    comparison._options = {"ema": ema, "rename": rename}
    return comparison


def entries_alone(side: CheckpointReader) -> list[TensorDiff]:
    """One checkpoint's tensors as a comparison would name and order them, all as added. No values are read."""
    tensors = _comparable(side, side)
    return [TensorDiff(name, None, None, tensors[name], None) for name in _by_depth(side, side, (), tensors)]


def _title(side: CheckpointReader, other: CheckpointReader) -> str:
    if side.is_ema != other.is_ema:
        return f"{side.name} ({'averaged' if side.is_ema else 'not averaged'})"
    return f"{side.name} ({side.key})" if side.key != other.key and side.name == other.name else side.name


def _comparable(side: CheckpointReader, other: CheckpointReader) -> _Tensors:
    """Groups as the weights that they stand for. Parts that are real numbers stay if that cannot be worked out.

    LoRA factors stay in any case. They are merged as well unless both sides scale them alike, so that a diff of two
    stages of training shows whether the base weights have moved.
    """
    scales = [[group.settings for group in each._groups if group.kind == LORA] for each in (side, other)]
    merges = None not in scales[0] + scales[1] and set(scales[0]) != set(scales[1])
    groups = [
        group for group in side._groups if (merges if group.kind == LORA else group.is_quantized or not group.problem)
    ]
    stored = weights_of(side)
    factors = {name: stored[name] for group in groups for name in group.optional}
    return unwrapped(combined(stored, groups)) | factors


def _same_codes(before: StoredTensor, after: StoredTensor) -> bool | None:
    if not (isinstance(before, Group) and isinstance(after, Group) and before.is_quantized):
        return None
    if before.kind != after.kind or len(before.parts) != len(after.parts):
        return None
    pairs = list(zip(before.parts.values(), after.parts.values(), strict=True))
    if any(a.problem or b.problem or (a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return None
    return all(fingerprint(a) == fingerprint(b) for a, b in pairs)


def _by_depth(first: CheckpointReader, second: CheckpointReader, carried: Iterable[str], new: _Tensors) -> list[str]:
    if keeps_order(second):
        return list(new)
    return list(dict.fromkeys([*(carried if keeps_order(first) else ()), *sorted(new, key=depth_guess)]))


def pair_tensors(old: _Tensors, new: _Tensors, ruled: dict[str, str]) -> dict[str, str]:
    """Equal names first; then equal values; then what names and shapes suggest, if the values bear it out."""
    pairs = {name: goal for name, goal in ruled.items() if goal in new}
    taken = set(pairs.values())
    left = {name: tensor for name, tensor in old.items() if name not in pairs}
    right = {name: tensor for name, tensor in new.items() if name not in taken}
    if not left or not right:
        return pairs
    found = find_renaming(*({name: tensor.shape for name, tensor in side.items()} for side in (left, right)))
    copies = _equal_values(left, right)
    taken = set(copies.values())
    for suggestion in (found.pairs, *found.proposals):
        open_pairs = {a: b for a, b in suggestion.items() if a not in copies and b not in taken}
        if suggestion is not found.pairs:
            open_pairs = _borne_out(open_pairs, left, right, suggestion.items() & copies.items())
        copies |= open_pairs
        taken.update(open_pairs.values())
    return pairs | copies


def _equal_values(left: _Tensors, right: _Tensors) -> dict[str, str]:
    """Tensors whose bytes occur once on each side. Constants, such as a bias of zeros, prove nothing."""
    kinds = [{(tensor.shape, tensor.dtype) for tensor in side.values()} for side in (left, right)]
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((left, right)):
        for name, tensor in side.items():
            if (tensor.shape, tensor.dtype) in kinds[1 - index] and tensor.numel > 1 and not tensor.problem:
                digest, varies = fingerprint(tensor)
                if varies:
                    groups[tensor.shape, tensor.dtype, digest][index].append(name)
    return {before[0]: after[0] for before, after in groups.values() if len(before) == len(after) == 1}


def _borne_out(pairs: dict[str, str], left: _Tensors, right: _Tensors, proven: set[tuple[str, str]]) -> dict[str, str]:
    """The pairs of those layers whose largest tensors point the same way."""
    layers = defaultdict(list)
    for name in pairs:
        if left[name].shape == right[pairs[name]].shape and not (left[name].problem or right[pairs[name]].problem):
            layers[name.rpartition(".")[0] or name].append(name)
    known = {name.rpartition(".")[0] for name, _ in proven} - {""}
    kept: dict[str, str] = {}
    for layer, names in layers.items():
        largest = max(names, key=lambda name: (left[name].numel, name.endswith("weight")))
        if layer in known or measure_delta(left[largest], right[pairs[largest]]).cosine > _PROBE_COSINE:
            kept |= {name: pairs[name] for name in names}
    return kept
