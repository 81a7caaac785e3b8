"""The hand-off: make a plain model, write it, load it back, compare, and only then put the folder in place."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.files import PathLike
from workbench.base.formatting import bytes_text
from workbench.editing.editor import Editor
from workbench.integrations import configs
from workbench.integrations.configs.building import Architecture
from workbench.integrations.configs.fields import config_of, fields
from workbench.integrations.configs.outputs import can_compare
from workbench.integrations.origins import pretrained_files
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.instance import Instance
from workbench.model.running.observing import observing
from workbench.model.running.probing import with_inputs
from workbench.model.structure.tree import Layer, Tree, class_names
from workbench.saving.pretrained import writing
from workbench.saving.pretrained.card import model_card
from workbench.saving.pretrained.figures import UNKNOWN, measure
from workbench.saving.pretrained.folder import CARD, HandOffFolder, write_listing
from workbench.saving.pretrained.obstacles import Inexpressible
from workbench.saving.pretrained.packing.choosing import live_grids
from workbench.saving.pretrained.packing.writing import rounding_noise, write_packed
from workbench.saving.pretrained.plain import plain_model
from workbench.saving.pretrained.tokenizer import matching_tokenizer, write_tokenizer
from workbench.surgery.lineage import lineage_of
from workbench.surgery.report import Report
from workbench.tensors import comparing
from workbench.tensors.chunks import require_values

_DEPTH_ALLOWANCE = 2  # rounding adds up over a whole model's layers


@dataclass(repr=False)
class PretrainedReport(Report):
    """`error` is the largest relative error of the loaded model's outputs. `padded` names the tensors that got zeros.

    `card` is the text of the model card.
    """

    files: list[Path] = field(default_factory=list)
    error: float = 0.0
    padded: list[str] = field(default_factory=list)
    card: str = ""


def save_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    inputs: Any = None,
    tokenizer: Any = None,
    tolerance: float | None = None,
    overwrite: bool = False,
) -> PretrainedReport:
    """Write a folder that plain transformers or diffusers loads, and check it. See `Workbench.save_pretrained`."""
    return hand_off(ModelContext(model, inputs), None, folder, tokenizer, tolerance, overwrite)


def library_layer(tree: Tree) -> Layer:
    """The model of transformers or diffusers that the whole model is, within peft's wrapper if it has one."""
    found = configs.configured(tree)
    if len(found) == 1 and (found[0] is tree.root or "PeftModel" in class_names(type(tree.root.module))):  # type: ignore[arg-type]
        return found[0]
    inside = f" Only {quoted(layer.path for layer in found)} is: give that to workbench.save_pretrained()." * bool(
        found
    )
    raise WorkbenchError(
        f"{type(tree.root.module).__name__} is not a model of transformers or diffusers, so it has no "
        f"from_pretrained.{inside} Use wb.export(), or wb.save()."
    )


def hand_off(
    context: ModelContext, editor: Editor | None, folder: PathLike, tokenizer: Any, tolerance: Any, overwrite: bool
) -> PretrainedReport:
    tree = context.tree()
    live = (layer := library_layer(tree)).module
    tolerance = None if tolerance is None else arguments.number("tolerance", tolerance)
    _require_plain_values(live, tree)
    tokenizer = matching_tokenizer(tokenizer, live, context)
    destination = HandOffFolder(folder, overwrite, pretrained_files(tree), with_tokenizer=tokenizer is not None)
    example = (with_inputs(context) or context).require_example("Checking the folder")
    expected, lineage = _outputs(tree.root.module, example, "The model"), lineage_of(context.model)
    grids, is_default = live_grids(live), tolerance is None
    if tolerance is None:
        tensors = [*tree.parameters.values(), *expected]
        tolerance = _DEPTH_ALLOWANCE * comparing.tolerance({tensor.dtype for tensor in tensors}, tensors)
    try:
        with torch.inference_mode(False):
            plain = plain_model(live, example)
        with destination.staging() as staging:
            if grids:
                loaded = write_packed(plain, grids, staging, live)
            else:
                writing.write(plain, staging)
                loaded = writing.read_back(plain, staging, live)
            size = sum(file.stat().st_size for file in staging.glob("*.safetensors"))
            if tokenizer is not None:
                write_tokenizer(tokenizer, staging)
            run = functools.partial(_outputs, loaded, example, "Loaded back, the model")
            if is_default:
                tolerance = max(tolerance, _DEPTH_ALLOWANCE * rounding_noise(loaded, run))
            error = _difference(run(), expected, tolerance)
            figures = measure(context, editor, layer.path, loaded, example, size)
            del loaded, run  # it may have mapped the files
            card = model_card(live, plain.model, lineage.edits, figures, example, plain.notes, is_packed=bool(grids))
            (staging / CARD).write_text(card, "utf-8")
            files = [destination.path / file.name for file in sorted(staging.iterdir())]
            write_listing(staging)
    except Inexpressible as obstacle:
        raise obstacle.refusal(type(live).__name__, lineage.steps) from None
    summary = (
        f"Wrote '{destination.path}' ({bytes_text(size)}{' and the tokenizer' * (tokenizer is not None)}). Checked: "
        f"loaded by {plain.library} as {type(plain.model).__name__}, it gives the model's output on "
        f"{'the example' if context.example else 'synthetic'} inputs (relative error {error:.0e})."
    )
    notes = [f"{name}: {f'{before} → ' * (before != UNKNOWN)}{after}." for name, before, after in figures]
    if tokenizer is None and getattr(live, "main_input_name", "") == "input_ids":
        notes.append("The folder has no tokenizer. Pass tokenizer= to add it.")
    return PretrainedReport(
        summary, notes=[*plain.notes, *notes], files=files, error=error, padded=list(plain.placed), card=card
    )


def _require_plain_values(model: nn.Module, tree: Tree) -> None:
    if fields(config_of(model)).get("quantization_config") is None and can_compare(Architecture(model)):
        return
    for name, slot in tree.tensors.items():
        if slot.tensor.is_meta:
            require_values(name, slot.tensor)
    raise WorkbenchError(
        "Nothing was written: the model has weights that are sharded, or packed by another library. Use its own "
        "save_pretrained(), or wb.save()."
    )


def _outputs(model: nn.Module, example: Example, who: str) -> list[Tensor]:
    """Without a KV cache, whose heads may be padded."""
    try:
        with observing(Instance.of(model, seed=0)):
            outputs = output_tensors(example.call(model))
    except Exception as error:
        raise WorkbenchError(f"Nothing was written. {who} fails on the inputs ({describe_error(error)}).") from error
    if not outputs:
        raise WorkbenchError(f"Nothing was written. {who} returns no tensor, so there is nothing to compare.")
    if any(output.isnan().any() for output in outputs):
        raise WorkbenchError(f"Nothing was written. {who} gives NaN on the inputs. wb.check() looks for the cause.")
    return outputs


def _difference(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> float:
    if [each.shape for each in actual] != [each.shape for each in expected]:
        raise Inexpressible("Loaded back, it gives outputs of other shapes.")
    error = max(map(comparing.relative_error, actual, expected))
    if error > tolerance:
        raise Inexpressible(f"Loaded back, its output differs by {error:.1e}, over the tolerance of {tolerance:.1e}.")
    return error
