"""What the list of layers can show as bars: a number for each row, and for each call where that is known."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from workbench.analysis.measure.flow import flow_of
from workbench.analysis.measure.profile import Profile, by_layer, profile
from workbench.analysis.measure.weight_change import StartingWeights
from workbench.base.formatting import bytes_text, percent, seconds_text, short_number
from workbench.editing.editor import Editor
from workbench.editing.script import entry_code
from workbench.model.running.context import structure_signature
from workbench.model.structure.tree import Tree
from workbench.tensors.shards import is_sharded
from workbench.training.gradient_norms import combined, gradient_norm
from workbench.training.updates import LayerUpdate
from workbench.views.outline import Outline, rate_text


class BarValues(NamedTuple):
    """`values` has one for each row of the outline, or is empty. `by_call` is by name, with the calls within each."""

    values: Sequence[float | None] = ()
    by_call: Mapping[str, float] | None = None
    note: str = ""
    code: str = ""  # the line to run, where the note says that something is missing
    is_old: bool = False
    can_repeat: bool = False  # by a click


class MeasuredSteps(Protocol):
    """The layers of a watched run, or of trial steps."""

    @property
    def layers(self) -> Mapping[str, LayerUpdate]: ...
    @property
    def layers_source(self) -> str: ...
    @property
    def norm_order(self) -> float: ...


class MeasureSource(NamedTuple):
    outline: Outline
    editor: Editor
    watching: MeasuredSteps


class Measure(NamedTuple):
    """`is_volatile` ones can change while the model stays the same."""

    title: str
    label: str
    text: Callable[[float], str]
    read: Callable[[MeasureSource], BarValues]
    needs_inputs: bool = False
    is_volatile: bool = False
    full_bar: float | None = None


class _Timed:
    profile: Profile | None = None
    conditions: Hashable = None


def measure_time(editor: Editor, tree: Tree, runs: int | None = None) -> Profile:
    """Profile the model, and keep the result for the screen."""
    kept = editor.context.attachment(_Timed)
    kept.profile, kept.conditions = profile(editor.context, tree, runs), _conditions(editor, tree)
    return kept.profile


def _conditions(editor: Editor, tree: Tree) -> Hashable:
    """What a run's time depends on. Training is not among it, and an undo brings the earlier state back."""
    devices = frozenset(slot.tensor.device for slot in tree.tensors.values())
    edits = tuple(entry_code(entry.steps) for entry in editor.history.done)
    return structure_signature(tree), devices, edits, editor.context.example


def _time(source: MeasureSource) -> BarValues:
    outline, editor, _ = source
    kept = editor.context.attachment(_Timed)
    found = kept.profile or measure_time(editor, outline.tree)
    is_old = kept.conditions != _conditions(editor, outline.tree)
    if math.isnan(found.seconds[found.flow]):
        return BarValues(note="A model on the meta device computes nothing, so it has no time.", can_repeat=is_old)
    by_call = dict(found.seconds)
    for call in reversed(found.seconds):
        if call.parent:
            by_call[call.parent] += by_call[call]
    total = seconds_text(by_call[found.flow])
    note = "Measured before the model or its inputs changed." if is_old else f"One forward pass takes {total}."
    values = list(map(by_layer(outline.tree, found.seconds).get, outline.names))
    return BarValues(
        values, {call.name: value for call, value in by_call.items()}, note, is_old=is_old, can_repeat=True
    )


def _memory(source: MeasureSource) -> BarValues:
    outline = source.outline
    calls = list(flow_of(outline.context, outline.tree).walk())
    totals = by_layer(outline.tree, {call: call.activation_bytes for call in calls if not call.children})
    values = [totals.get(name) or None for name in outline.names]
    return BarValues(values, {call.name: call.activation_bytes for call in calls})


def _multiply_adds(source: MeasureSource) -> BarValues:
    assert source.outline.trace is not None
    return BarValues([source.outline.trace.multiply_adds[name] or None for name in source.outline.names])


def zero_shares(outline: Outline) -> list[float | None]:
    counts = outline.zero_counts(outline.tree.parameters.values())
    zeros = outline.totals({key: each.zeros for key, each in counts.items()})
    sizes = outline.totals({key: each.size for key, each in counts.items()})
    return [count / size if size else None for count, size in zip(zeros, sizes, strict=True)]


def _bits(source: MeasureSource) -> BarValues:
    if source.outline.bits[0] is None:
        return BarValues(note="Nothing is quantized. Use the Quantize tool, or run:", code="wb.quantize(bits=8)")
    return BarValues(source.outline.bits, note="The mean over the quantized weights.")


def _rate(source: MeasureSource) -> BarValues:
    if not source.outline.context.rates.chosen:
        return BarValues(note="No learning rates are set. Use the Rates tool, or run:", code="wb.set_rates(1e-4)")
    return BarValues([rates and rates[1] for rates in source.outline.rate_ranges])


def _gradient(source: MeasureSource) -> BarValues:
    outline, _, run = source
    if run.layers:  # a loop has usually cleared .grad by now
        norms = _layer_norms(outline, {path: each.gradient_norm for path, each in run.layers.items()}, run.norm_order)
        return BarValues(norms, note=f"The median {run.layers_source}.")
    tensors = [each for each in outline.tree.parameters.values() if each.grad is not None and not is_sharded(each)]
    if not tensors:
        return BarValues(note="No parameter has a gradient. Watch a training run, or run:", code="loss.backward()")
    squares = outline.sums({id(each): gradient_norm(each) ** 2 for each in tensors})
    return BarValues([each and math.sqrt(each) for each in squares], note="The norm of each parameter's .grad.")


def _update(source: MeasureSource) -> BarValues:
    outline, _, run = source
    if not (layers := {path: each for path, each in run.layers.items() if not math.isnan(each.update_ratio)}):
        code = "wb.layer_updates(batches, loss=fn)  # fn(model, batch)"
        return BarValues(note="No step has been measured. Train under wb.watch(optimizer), or run:", code=code)
    moves = {path: each.update_ratio * each.weight_norm for path, each in layers.items() if each.weight_norm}
    sizes = {path: each.weight_norm for path, each in layers.items()}
    pairs = zip(_layer_norms(outline, moves), _layer_norms(outline, sizes), strict=True)
    values = [moved / size if moved is not None and size else None for moved, size in pairs]
    return BarValues(values, note=f"‖Δw‖ / ‖w‖ of one step: the median {run.layers_source}.")


def _layer_norms(outline: Outline, by_path: Mapping[str, float], p: float = 2.0) -> list[float | None]:
    """For each row, the norm of all that is under it, from that of each layer's own parameters."""
    norms = [by_path.get(name) for name in outline.names]
    for row in range(len(norms) - 1, 0, -1):
        if (norm := norms[row]) is not None:
            norms[outline.parents[row]] = combined([norms[outline.parents[row]] or 0, norm], p)
    return norms


def _change(source: MeasureSource) -> BarValues:
    outline = source.outline
    start = outline.context.attachment(StartingWeights)
    if not start.is_taken:
        start.take(outline.tree)
        start.is_late = True
    found = {key: squares for key, slots in outline.tree.aliases.items() if (squares := start.squares(slots))}
    moved, sizes = (outline.sums({key: squares[n] for key, squares in found.items()}) for n in (0, 1))
    since = "this column was first shown" if start.is_late else "the workbench was made"
    note = f"‖w − w₀‖ / ‖w₀‖ since {since}. Large tensors are estimated."
    return BarValues(list(map(_relative, moved, sizes)), note=note)


def _relative(moved: float | None, size: float | None) -> float | None:
    if not moved or math.isinf(moved) or math.isnan(moved):
        return moved
    return math.sqrt(moved / size) if size else None  # a bias that began at zero has moved by no share of itself


def _change_text(share: float) -> str:
    return "new" if math.isinf(share) else percent(share, None)


def _norm_text(norm: float) -> str:
    return f"{norm:.3g}" if norm == 0 or 0.01 <= norm < 1000 else rate_text(norm)


MEASURES = {
    "parameters": Measure("Params", "parameters", short_number, lambda source: BarValues(source.outline.sizes)),
    "macs": Measure("MACs", "multiply-adds", short_number, _multiply_adds, needs_inputs=True),
    "time": Measure("Time", "time", seconds_text, _time, needs_inputs=True, is_volatile=True),
    "memory": Measure("Memory", "activation memory", bytes_text, _memory, needs_inputs=True),
    "zeros": Measure("Zero", "zeros", percent, lambda source: BarValues(zero_shares(source.outline)), full_bar=1.0),
    "bits": Measure("Bits", "bits", "{:.3g}".format, _bits, full_bar=8.0),
    "rate": Measure("LR", "learning rate", rate_text, _rate),
    "gradient": Measure("Gradient", "gradient norm", _norm_text, _gradient, is_volatile=True),
    "update": Measure("Update", "update-to-weight ratio", rate_text, _update, is_volatile=True),
    "change": Measure("Change", "change since the start", _change_text, _change),
}


def needs_inputs(what: str, outline: Outline) -> BarValues | None:
    """Why there is no run to read, if there is none."""
    if outline.trace is not None:
        return None
    if outline.context.example is not None:
        return BarValues(note=f"{what} needs a model that runs on its example inputs.")
    return BarValues(note=f"{what} needs example inputs. Run this in a cell:", code="wb.set_inputs(inputs)")


def read(name: str, source: MeasureSource) -> BarValues:
    measure = MEASURES[name]
    missing = needs_inputs(f"Showing {measure.label}", source.outline) if measure.needs_inputs else None
    return missing or measure.read(source)
