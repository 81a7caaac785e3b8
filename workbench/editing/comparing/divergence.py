"""Runs two models on the same inputs, and finds the first layer at which they differ by more than rounding."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import percent
from workbench.checkpoints.rules import Rules
from workbench.editing.comparing.ancestry import Ancestry
from workbench.editing.comparing.errors import CallError, call_error
from workbench.editing.comparing.pairing import pair_calls, pair_layers
from workbench.editing.comparing.recording import Call, OutputStore, Recording, record
from workbench.editing.editor import Editor
from workbench.editing.history import TrainedSince
from workbench.editing.quality import rewound
from workbench.model.running.example import Example
from workbench.model.running.nested import tensors_in
from workbench.model.structure.tree import Tree
from workbench.surgery.lineage import lineage_of
from workbench.tensors.batches import map_tensors
from workbench.tensors.comparing import with_rounding_noise

_MARGIN = 3  # over what a simulated rounding in every layer does to a layer's output
_FLOAT32_FLOOR = 1e-5  # sums in another order


class LayerError(NamedTuple):
    """A row of `wb.compare()`."""

    layer: str
    type: str
    error: float
    max_difference: float
    differs: bool
    nans: int
    calls: int
    other: str | None
    note: str


@dataclasses.dataclass
class Divergence:
    rows: list[LayerError]
    first_difference: str | None
    first_nan: str | None
    only_in_other: list[str]
    sentences: list[str]


def find_divergence(editor: Editor, other: nn.Module | Editor | None, rename: Rules | None = None) -> Divergence:
    with editor.lock, OutputStore() as store:
        context, notes = editor.context, list[str]()
        theirs_is = "the unedited model" if other is None else "the other model"
        their_example = other.context.example if isinstance(other, Editor) else None
        example = context.example or their_example or context.require_example("compare")
        ours = record(context.tree(), example, store, "This model")
        ancestry = Ancestry(ours.tree, editor.history.done)
        if other is None:
            if rename is not None:
                raise WorkbenchError("rename= is for the names of another model. The history knows the unedited ones.")
            theirs = _unedited(editor, ancestry, store, notes)
            pairs = pair_calls(ours, theirs, ancestry.origins, by_order=False)
        else:
            tree = other.context.tree() if isinstance(other, Editor) else Tree(other)
            forward = (their_example and their_example.forward) or example.forward
            their_example = Example(_in_dtype_of(tree, ours.tree, example.inputs), forward)
            theirs = record(tree, their_example, store, "The other model")
            reverse = Ancestry(tree, other.history.done if isinstance(other, Editor) else [])
            is_open = rename is None and _shapes(tree) != _shapes(ours.tree)
            if is_open and editor.history.done and ancestry.starts_from(tree):
                ancestry.mark_kept(theirs, their_example)
                pairs = pair_calls(ours, theirs, ancestry.origins, by_order=False)
            elif is_open and isinstance(other, Editor) and other.history.done and reverse.starts_from(ours.tree):
                reverse.mark_kept(ours, example)
                layers = {origin: path for path, origin in reversed(reverse.origins.items())}
                pairs = pair_calls(ours, theirs, layers, by_order=False)
            else:
                pairs = pair_calls(ours, theirs, pair_layers(ours.tree, tree, rename), by_order=True)
        errors = {call: call_error(call, partner, store) for call, partner in pairs.items()}
        differing = _beyond_rounding(ours, theirs, pairs, errors, example, store)
    rows = _rows(ours, theirs, pairs, errors, differing)
    first = _first_difference(ours, errors, differing)
    met = {call.layer.path for call in pairs.values()}
    lone = {call.layer.path: call.layer for call in theirs.calls if call.layer.path not in met}
    missing = [path for path, layer in lone.items() if not any(each.path in lone for each in layer.ancestors())]
    their_nan = next((c.layer.path for c, p in pairs.items() if p.layer.path == theirs.first_nan), theirs.first_nan)
    sentences = [*_verdict(rows, first, errors, theirs_is), *_nan_sentences(ours, theirs, theirs_is)]
    sentences += [f"Only {theirs_is} runs {quoted(missing)}."] * bool(missing)
    first_nan = their_nan if ours.first_nan is None else ours.first_nan
    return Divergence(rows, first.layer.path if first else None, first_nan, missing, sentences + notes)


def _unedited(editor: Editor, ancestry: Ancestry, store: OutputStore, notes: list[str]) -> Recording:
    context, edited_example = editor.context, editor.context.example
    if editor.in_transaction:
        raise WorkbenchError("The unedited model cannot be had inside a transaction. Compare after it.")
    try:
        with rewound(editor, 0):
            example = context.require_example("Comparing with the unedited model")
            found = record(context.tree(), example, store, "The unedited model")
            ancestry.mark_kept(found, example)
            moved = lineage_of(context.model).baseline.changed(found.tree)
    except TrainedSince:
        raise WorkbenchError(
            "Training or another change has moved the edited weights, so the history cannot give the unedited model "
            "back. Pass a copy of it, as in wb.compare(original)."
        ) from None
    if not editor.history.done:
        notes.append("There are no edits, so the model was compared with itself.")
    if moved:
        notes.append(
            f"The history does not take back what training or other code did to {quoted(moved, 3)}: both sides have it."
        )
    if example is not edited_example:
        notes.append("An edit adapted the example inputs, so the unedited model ran on those from before it.")
    return found


def _shapes(tree: Tree) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tree.parameters.items()}


def _in_dtype_of(theirs: Tree, ours: Tree, inputs: Any) -> Any:
    dtypes = ((each.dtype for each in tree.parameters.values() if each.is_floating_point()) for tree in (ours, theirs))
    old, new = (next(each, None) for each in dtypes)
    return inputs if new in (old, None) else map_tensors(lambda t: t.to(new) if t.dtype == old else t, inputs)


def _beyond_rounding(
    ours: Recording,
    theirs: Recording,
    pairs: dict[Call, Call],
    errors: dict[Call, CallError],
    example: Example,
    store: OutputStore,
) -> set[Call]:
    """A deep model can amplify rounding, so each layer's limit comes from a run with simulated rounding."""
    eps = {call: max(call.eps, partner.eps) for call, partner in pairs.items()}
    floors = {call: max(each, min(1000 * each, _FLOAT32_FLOOR)) for call, each in eps.items()}
    suspects = {call for call in pairs if errors[call].error > floors[call]}
    limits = dict(floors)
    if suspects:
        sizes = [eps.get(call, call.eps) * bool(call.layer.tensors) for call in ours.calls]
        disturb = functools.partial(_rounded, torch.Generator().manual_seed(0), sizes)
        noisy = record(ours.tree, example, store, "With simulated rounding, this model", disturb)
        for call, twin in pair_calls(ours, noisy, {path: path for path in ours.tree.layers}, by_order=False).items():
            if call in suspects and math.isfinite(noise := call_error(twin, call, store).error):
                limits[call] = max(limits[call], _MARGIN * noise)
    # In half precision a small edit is no larger than rounding. But other weights are no rounding, nor what follows.
    found, is_edited = set(), False
    for call in (each for each in ours.calls if each in pairs):
        own = zip(ours.weights[call.layer.path], theirs.weights[pairs[call].layer.path], strict=False)
        is_moved = errors[call].error > _FLOAT32_FLOOR
        is_edited = is_edited or (is_moved and any(a[:2] == b[:2] and a != b for a, b in own))
        if errors[call].error > limits[call] or (is_edited and is_moved):
            found.add(call)
    return found


def _rounded(generator: torch.Generator, sizes: list[float], number: int, output: Any) -> Any:
    def rounded(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        return with_rounding_noise(tensor, sizes[number], generator)

    return map_tensors(rounded, output) if number < len(sizes) and sizes[number] and tensors_in(output) else None


def _first_difference(ours: Recording, errors: dict[Call, CallError], differing: set[Call]) -> Call | None:
    """Another shape counts unless the models agree again after it, as they do when only the layout differs."""
    reshaped = None
    for call in (each for each in ours.calls if each in errors):
        if call in differing:
            return reshaped or call
        if errors[call].is_reshaped:
            reshaped = reshaped or call
        elif not math.isnan(errors[call].error):
            reshaped = None
    return reshaped


def _rows(
    ours: Recording, theirs: Recording, pairs: dict[Call, Call], errors: dict[Call, CallError], differing: set[Call]
) -> list[LayerError]:
    """A layer that ran several times has its worst error, and stands where it first differs."""
    layers, positions = defaultdict(list), {call: position for position, call in enumerate(ours.calls)}
    for call in ours.calls:
        layers[call.layer.path].append(call)
    their_calls, rows = Counter(call.layer.path for call in theirs.calls), {}
    for path, calls in layers.items():
        paired = [call for call in calls if call in pairs]
        failing = [call for call in paired if call in differing or errors[call].is_reshaped]
        worst = max(failing or paired, key=lambda call: (errors[call].error >= 0, errors[call].error), default=None)
        found = errors[worst] if worst else CallError(note="no counterpart")
        other = pairs[worst].layer.path if worst else None
        note = found.note
        if paired and len(paired) < len(calls):
            note = "; ".join(filter(None, [note, f"{len(paired)} of {len(calls)} calls compared"]))
        elif other is not None and their_calls[other] > len(calls):
            note = "; ".join(filter(None, [note, f"the other runs {their_calls[other]} times"]))
        nans = sum(output.nans for call in calls for output in call.outputs)
        kind = type(calls[0].layer.module).__name__
        row = LayerError(path, kind, found.error, found.largest_step, bool(failing), nans, len(calls), other, note)
        rows[positions[(failing or calls)[0]]] = row
    return [rows[position] for position in sorted(rows)]


def error_text(error: float) -> str:
    if not math.isfinite(error):
        return "–" if math.isnan(error) else "∞"
    return f"{error:.1e}" if 0 < error < 1e-4 or error >= 100 else percent(error, None)


def _place(path: str) -> str:
    return repr(path) if path else "the model's own forward"


def _verdict(rows: list[LayerError], first: Call | None, errors: dict[Call, CallError], theirs_is: str) -> list[str]:
    compared = [row for row in rows if not math.isnan(row.error)]
    count = f"{len(compared):,} of {len(rows):,} layers were compared."
    if first is None:
        if not compared:
            return [f"No output could be compared with one of {theirs_is}."]
        largest = max(row.error for row in compared)
        where = " in the channels kept" * any("channels kept" in row.note for row in compared)
        how = f" by more than rounding (at most {error_text(largest)})" if largest else ""
        verdict = [f"No layer differs from {theirs_is}{where}{how}."]
    else:
        error = errors[first].error
        how = f"by {error_text(error)}" if math.isfinite(error) else "where one side is NaN, infinite or all zero"
        how = f"in shape ({errors[first].note.partition(': ')[2]})" if errors[first].is_reshaped else how
        verdict = [f"The first difference from {theirs_is} is at {_place(first.layer.path)}, {how}."]
        output = next(row.error for row in rows if not row.layer)
        verdict += [f"The output's error is {error_text(output)}."] * (math.isfinite(output) and bool(first.layer.path))
    return verdict + [count] * (len(compared) < len(rows))


def _nan_sentences(ours: Recording, theirs: Recording, theirs_is: str) -> list[str]:
    if ours.nan_in_inputs:
        return ["The example inputs hold NaN."]
    sides = {"this model": ours.first_nan, theirs_is: theirs.first_nan}
    found = [f"In {who}, {_place(path)} makes the first NaN." for who, path in sides.items() if path is not None]
    return found or ["No layer's output holds a NaN."]
