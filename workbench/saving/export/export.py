"""Exporting: capture the model, write it beside its destination, run that file, and only then put it in place."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write
from workbench.base.formatting import short_number
from workbench.base.torch_private import rolled_recurrence
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree
from workbench.saving.export import activations, program_file
from workbench.saving.export.axes import Dynamic, Sizes, requested, resized
from workbench.saving.export.capturing import Captured, capture
from workbench.saving.export.limits import AxisLimits
from workbench.saving.export.signature import (
    ExportCall,
    ExportWrapper,
    Runner,
    input_names,
    is_plain,
    named_tensors,
    plain,
)
from workbench.surgery.report import Report
from workbench.tensors import comparing
from workbench.tensors.chunks import require_values
from workbench.tensors.shards import is_sharded

_DEPTH_ALLOWANCE = 10  # rounding adds up over a whole model's layers


@dataclass(repr=False)
class ExportReport(Report):
    """`files` were written, the one asked for first. `error` is the largest relative error of its outputs.

    `limits` has the `low`, `high` and `step` of each dynamic axis, by input and axis.
    """

    files: list[Path] = field(default_factory=list)
    error: float = 0.0
    limits: dict[tuple[str, int], AxisLimits] = field(default_factory=dict)


def export(
    model: nn.Module,
    inputs: Any,
    path: PathLike,
    *,
    dynamic: Dynamic | None = None,
    dynamic_batch: bool = False,
    tolerance: float | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Write the model in eval mode to a `.pt2` or `.onnx` file, and check it by running it. See `Workbench.export`."""
    return export_context(ModelContext(model, inputs), path, dynamic, dynamic_batch, tolerance, overwrite)


def export_context(
    context: ModelContext,
    path: PathLike,
    dynamic: Dynamic | None,
    dynamic_batch: bool,
    tolerance: float | None,
    overwrite: bool,
) -> ExportReport:
    final, tree, example = as_path(path), context.tree(), context.require_example("Exporting")
    if is_onnx := _is_onnx(final):
        from workbench.saving.export import onnx_file, onnx_integers
    is_marked = onnx_file.is_marked if is_onnx else program_file.is_marked
    # The weights of a large ONNX file are ours if that file is.
    rule = OverwriteRule("an exported model", lambda _: final.is_file() and is_marked(final), overwrite)
    tolerance = None if tolerance is None else arguments.number("tolerance", tolerance)
    for name, slot in tree.tensors.items():
        if slot.tensor.is_meta or nn.parameter.is_lazy(slot.tensor) or is_sharded(slot.tensor):
            require_values(name, slot.tensor)
    context.trace(tree)
    model, call = tree.root.module, ExportCall.of(example, context.model)
    inputs = input_names(call, model if example.forward is None else None)
    asked = requested(call, inputs, dynamic, arguments.flag("dynamic_batch", dynamic_batch))
    quantized = onnx_integers.quantized_weights(tree) if is_onnx else []

    dropped: list[str] = []
    leaves = (Tensor,) if is_onnx else (Tensor, int, float)
    with observing(context.model), unfused_attention(), _quiet(), atomic_write(final, rule) as staged:
        if not (outputs := named_tensors(plain(output := example.call(model), leaves, dropped))):
            raise WorkbenchError("The model returns no tensor, so there is nothing to export.")
        module = (
            model if is_plain(output, leaves) and example.forward is None else ExportWrapper(model, example, leaves)
        )
        if tolerance is None:
            tensors = [*tree.parameters.values(), *outputs.values()]
            tolerance = _DEPTH_ALLOWANCE * comparing.tolerance({tensor.dtype for tensor in tensors}, tensors)

        def trace(sample: ExportCall, shapes: torch.export.ShapesCollection | None) -> torch.export.ExportedProgram:
            with _blaming(_capture_failure(tree)), activations.marked() if is_onnx else nullcontext():
                return torch.export.export(module, sample.args, sample.kwargs, dynamic_shapes=shapes)

        captured = capture(module, call, inputs, asked, trace)
        attempts = captured.without_guards() if is_onnx else [captured]
        for captured in attempts:
            with (
                _blaming(f"The model cannot be written as {'ONNX' if is_onnx else 'a program'}"),
                rolled_recurrence() if asked else nullcontext(),
            ):
                if is_onnx:
                    run, read_codes, notes = onnx_file.write(captured, staged, list(outputs), quantized)
                else:
                    run, read_codes, notes = program_file.write(captured.program, staged), None, []
            with suppress(WorkbenchError) if captured is not attempts[-1] else nullcontext():
                errors = [_check(run, read_codes, module, call, sizes, tolerance) for sizes in captured.checks]
                break
        files = [final, *(final.parent / file.name for file in staged.parent.iterdir() if file != staged)]

    error, given_ties = map(max, zip(*errors, strict=True))
    size_text = short_number(sum(file.stat().st_size for file in files))
    summary = (
        f"Wrote '{final}' ({size_text}{'' if size_text[-1].isalpha() else ' '}B). Checked: run by "
        f"{'ONNX Runtime' if is_onnx else 'PyTorch'}{f' at {len(errors)} shapes' if asked else ''}, "
    )
    if error <= tolerance:
        summary += f"it gives the model's output (relative error {error:.0e})."
    else:
        summary += (
            f"it gives the model's output when both break the ties in rounding activations alike (relative error "
            f"{given_ties:.0e}). With each breaking its own, they differ by {error:.0e}."
        )
    if not is_onnx and GRIDS.by_name(tree):
        notes.append("A program holds quantized weights as floats, so it is no smaller. An .onnx file holds integers.")
    notes += [f"Left out of the output, as it is not made of tensors: {quoted(dropped)}."] if dropped else []
    notes += _axis_notes(captured)
    notes += [f"The weights are in '{file}', which must stay beside it." for file in files[1:]]
    limits = {
        (member.input, member.dim): each.following(axis.size, member.size, member.rate)
        for axis, each in captured.limits.items()
        for member in axis.members
    }
    return ExportReport(summary, notes=notes, files=files, error=error, limits=limits)


def _check(
    run: Runner,
    read_codes: activations.CodeReader | None,
    module: nn.Module,
    call: ExportCall,
    sizes: Sizes,
    tolerance: float,
) -> tuple[float, float]:
    """The file's error, and that error if the model breaks ties in rounding its activations as the file does."""
    call, where = resized(call, sizes), _with(sizes)

    def compared() -> float:
        pairs = zip(found, named_tensors(call.run(module)).values(), strict=True)
        return max(comparing.relative_error(actual.to(wanted.device), wanted) for actual, wanted in pairs)

    with _blaming(f"The exported model does not run{where}"):
        found = run(call)
        error = given_ties = compared()
        if read_codes is not None and error > tolerance / 100:
            with activations.breaking_ties_as(read_codes(call)):
                given_ties = compared()
    if given_ties > tolerance:
        raise WorkbenchError(
            f"The exported model's output differs from the model's by {given_ties:.1e}{where}, which is over the "
            f"tolerance of {tolerance:.1e}, so nothing was written. "
            + "If its code branches on those sizes, make fewer axes dynamic. " * bool(sizes)
            + "If the model is random in eval mode, pass a tolerance=."
        )
    return error, given_ties


def _with(sizes: Sizes) -> str:
    return " with " * bool(sizes) + " and ".join(f"{axis.members[0]} at {size}" for axis, size in sizes.items())


def _axis_notes(captured: Captured) -> list[str]:
    notes = []
    for axis, limits in captured.limits.items():
        checked = quoted(sorted({sizes[axis] for sizes in captured.checks}), limit=12)
        lead, *followers = axis.members
        follows = f" It goes with {' and '.join(map(str, followers))}." if followers else ""
        but = f", except {quoted(holes)}" if (holes := captured.holes.get(axis)) else ""
        notes.append(f"The size of {lead} may be {limits}{but}: checked at {checked}.{follows}")
    if captured.corners:
        notes.append(f"The program refuses some combinations of those sizes, as{_with(captured.corners[0])}.")
    return notes


def _is_onnx(path: Path) -> bool:
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise WorkbenchError(f"Cannot tell the format of '{path}'. End the name in .pt2 for torch.export, or in .onnx.")
    if path.suffix.lower() == ".pt2":
        return False
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise WorkbenchError(f"ONNX needs {quoted(missing)}. Run: pip install 'model-surgery-workbench[onnx]'")
    return True


def _capture_failure(tree: Tree) -> str:
    """PyTorch's own error for a scripted layer does not say what or where it is."""
    scripted = [path for path, layer in tree.layers.items() if isinstance(layer.module, torch.jit.ScriptModule)]
    return "torch.export cannot capture this model" + (
        f", in which {quoted(scripted[:1])} is TorchScript" if scripted else ""
    )


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
        raise WorkbenchError(
            f"{what} ({describe_error(cause)}). Nothing was written. Replace the layer at fault, or use wb.save()."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals, and print a whole graph when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
