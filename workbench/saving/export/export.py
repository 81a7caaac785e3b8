"""Exporting: capture the model, write it beside its destination, run that file, and only then put it in place."""

import importlib.util
import io
import itertools
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write
from workbench.base.formatting import short_number
from workbench.base.torch_private import pytree
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import observing, unfused_attention
from workbench.saving.export.signature import ExportCall, ExportWrapper, is_plain, named_tensors, plain
from workbench.surgery.report import Report
from workbench.tensors import comparing
from workbench.tensors.chunks import require_values
from workbench.tensors.shards import is_sharded

Runner = Callable[[ExportCall], list[Tensor]]
_MARK = "exported_by_workbench"  # in each file, so that the next export may replace it
_DEPTH_ALLOWANCE = 10  # rounding adds up over a whole model's layers


@dataclass(repr=False)
class ExportReport(Report):
    """`files` were written, the one asked for first. `error` is the largest relative error of its outputs."""

    files: list[Path] = field(default_factory=list)
    error: float = 0.0


def export(
    model: nn.Module,
    inputs: Any,
    path: PathLike,
    *,
    dynamic_batch: bool = False,
    tolerance: float | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Write the model in eval mode to a `.pt2` or `.onnx` file, and check it by running it. See `Workbench.export`."""
    return export_context(ModelContext(model, inputs), path, dynamic_batch, tolerance, overwrite)


def export_context(
    context: ModelContext, path: PathLike, dynamic_batch: bool, tolerance: float | None, overwrite: bool
) -> ExportReport:
    final, tree, example = as_path(path), context.tree(), context.require_example("Exporting")
    is_onnx = _is_onnx(final)
    # The weights of a large ONNX file are ours if that file is.
    rule = OverwriteRule("an exported model", lambda _: final.is_file() and _is_marked(final, is_onnx), overwrite)
    tolerance = None if tolerance is None else arguments.number("tolerance", tolerance)
    for name, slot in tree.tensors.items():
        if slot.tensor.is_meta or nn.parameter.is_lazy(slot.tensor) or is_sharded(slot.tensor):
            require_values(name, slot.tensor)
    context.trace(tree)
    model, call = tree.root.module, ExportCall.of(example, context.model)
    calls, batched = [call], None
    if arguments.flag("dynamic_batch", dynamic_batch):  # a batch of one would be taken for a constant
        size = max(call.batch_size(), 2)
        calls = [call.with_batch(size), call.with_batch(size + 1), call.with_batch(1)]
        batched = list(map(call.is_batched, call.tensors()))

    dropped: list[str] = []
    leaves = (Tensor,) if is_onnx else (Tensor, int, float)
    with observing(context.model), unfused_attention(), _quiet(), atomic_write(final, rule) as staged:
        output = example.call(model)
        if not (names := list(named_tensors(plain(output, leaves, dropped)))):
            raise WorkbenchError("The model returns no tensor, so there is nothing to export.")
        module = (
            model if is_plain(output, leaves) and example.forward is None else ExportWrapper(model, example, leaves)
        )
        with _blaming("torch.export cannot capture this model"):
            program = _capture(module, calls[0], batched)
        with _blaming(f"The model cannot be written as {'ONNX' if is_onnx else 'a program'}"):
            run = _write_onnx(program, staged, names) if is_onnx else _write_program(program, staged)
        with _blaming("The exported model does not run"):
            pairs = [
                pair for each in calls for pair in zip(run(each), named_tensors(each.run(module)).values(), strict=True)
            ]
        error = max(comparing.relative_error(actual.to(wanted.device), wanted) for actual, wanted in pairs)
        if tolerance is None:
            tensors = [*tree.parameters.values(), *(wanted for _, wanted in pairs)]
            tolerance = _DEPTH_ALLOWANCE * comparing.tolerance({tensor.dtype for tensor in tensors}, tensors)
        if error > tolerance:
            raise WorkbenchError(
                f"The exported model's output differs from the model's by {error:.1e}, which is over the tolerance of "
                f"{tolerance:.1e}, so nothing was written. If the model is random in eval mode, pass a tolerance=."
            )
        files = [final, *(final.parent / file.name for file in staged.parent.iterdir() if file != staged)]

    sizes = f" at batch sizes {quoted(sorted(each.batch_size() for each in calls))}" if dynamic_batch else ""
    size_text = short_number(sum(file.stat().st_size for file in files))
    summary = (
        f"Wrote '{final}' ({size_text}{'' if size_text[-1].isalpha() else ' '}B). Checked: run by "
        f"{'ONNX Runtime' if is_onnx else 'PyTorch'}{sizes}, it gives the model's output (relative error {error:.0e})."
    )
    notes = [f"Left out of the output, as it is not made of tensors: {quoted(dropped)}."] if dropped else []
    notes += [f"The weights are in '{file}', which must stay beside it." for file in files[1:]]
    return ExportReport(summary, notes=notes, files=files, error=error)


def _is_onnx(path: Path) -> bool:
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise WorkbenchError(f"Cannot tell the format of '{path}'. End the name in .pt2 for torch.export, or in .onnx.")
    if path.suffix.lower() == ".pt2":
        return False
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise WorkbenchError(f"ONNX needs {quoted(missing)}. Run: pip install 'model-surgery-workbench[onnx]'")
    return True


def _capture(module: nn.Module, call: ExportCall, batched: list[bool] | None) -> torch.export.ExportedProgram:
    """`batched` says of each tensor whether its first axis may have any size."""
    call, shapes = call.copy(), torch.export.ShapesCollection()
    for tensor in itertools.compress(call.tensors(), batched or ()):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, call.args, call.kwargs, dynamic_shapes=shapes if batched else None)


def _is_marked(path: Path, is_onnx: bool) -> bool:
    if not is_onnx:
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_MARK}") for name in archive.namelist())
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        return any(entry.key == _MARK for entry in onnx.load(path, load_external_data=False).metadata_props)
    except DecodeError:
        return False


class _ErrorOnClose(io.FileIO):
    """If a write raises, PyTorch's archive writer fails again in its destructor, which aborts the process."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and self._error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return len(whole)

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        if self._error is not None:
            raise self._error


def _write_program(program: torch.export.ExportedProgram, path: Path) -> Runner:
    with _ErrorOnClose(path, "wb") as stream:
        torch.export.save(program, stream, extra_files={_MARK: ""})
    with path.open("rb") as stream:
        loaded = torch.export.load(stream).module()
    return lambda call: list(named_tensors(call.run(loaded)).values())


def _write_onnx(program: torch.export.ExportedProgram, path: Path, output_names: list[str]) -> Runner:
    import onnxruntime

    taken = set(program.graph_signature.user_inputs)
    names = [f"{name}_out" if name in taken else name for name in output_names]
    converted = torch.onnx.export(program, output_names=names, verbose=False)
    assert converted is not None
    converted.model.metadata_props[_MARK] = "1"
    converted.save(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    # The exporter renames an input that is also an output.
    wanted = {e.name if e.name in taken else e.name.removesuffix("_orig"): e.name for e in session.get_inputs()}

    def run(call: ExportCall) -> list[Tensor]:
        leaves = zip(program.graph_signature.user_inputs, pytree.tree_leaves((call.args, call.kwargs)), strict=True)
        feed = {wanted[name]: leaf.cpu().numpy() for name, leaf in leaves if name in wanted}
        return [torch.as_tensor(array, device="cpu") for array in session.run(names, feed)]

    return run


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
