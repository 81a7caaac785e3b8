"""The check of an edit that should keep the output, as `Edit.keeps_output` declares."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import percent
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.running.probing import with_inputs
from workbench.model.running.quick_products import quick_products
from workbench.model.structure.tree import unwrap
from workbench.surgery.report import Report
from workbench.tensors.chunks import has_values
from workbench.tensors.comparing import TF32_EPS, relative_error, tolerance, with_rounding_noise

_MARGIN = 8  # over what one simulated rounding in every layer does to the output


def check_output_kept(kind: str, context: ModelContext, journal: Journal, start: int, report: Report) -> None:
    """Raises if the journal's changes from `start` on moved the output in eval mode by more than rounding can."""
    model = context.model
    with journal.as_before(start):
        example = runnable.example if (runnable := with_inputs(context)) else None
        if example is None:
            report.notes.append("The output was not compared with that before, which needs example inputs.")
            return
        try:
            before = _outputs(model, example)
        except Exception as error:
            report.notes.append(f"The output was not compared, as the model failed before ({describe_error(error)}).")
            return
    try:
        after = _outputs(model, example)
    except Exception as error:
        raise WorkbenchError(f"After {kind} the model fails ({describe_error(error)}). Nothing was changed.") from error
    if not (errors := _errors(after, before)):
        report.notes.append("The output was not compared with that before: it has no values of the same shape.")
        return
    floor = tolerance([each.dtype for each in before], before)
    if max(errors.values()) > floor:
        with journal.as_before(start):
            noise = _errors(_outputs(model, example, rounding=True), before)
        if moved := [error for index, error in errors.items() if error > max(floor, _MARGIN * noise.get(index, 0))]:
            raise WorkbenchError(
                f"{kind} should keep the output, but would change the output by {percent(min(max(moved), 1e4), 2)}, "
                "which is more than rounding. One of the layers does more than its class says, as through a subclass "
                "or a hook. Nothing was changed. Try a narrower target."
            )
    inputs = "" if context.example else " on random inputs"
    report.summary += f" In eval mode the output differs by {max(errors.values()):.0e}{inputs}."


def _outputs(model: nn.Module, example: Example, *, rounding: bool = False) -> list[Tensor]:
    with quick_products(model), observing(model), unfused_attention():
        hook = functools.partial(_rounded, torch.Generator().manual_seed(0))
        for module in model.modules() if rounding else ():
            if module._parameters and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(hook)
        found = output_tensors(example.call(unwrap(model)))
        return [each.clone() for each in found if each.is_floating_point() and has_values(each)]


def _rounded(generator: torch.Generator, module: nn.Module, args: Any, output: Any) -> Any:
    """Moves each value by up to one unit in its last place."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    eps = max(torch.finfo(output.dtype).eps, TF32_EPS * output.is_cuda)
    return with_rounding_noise(output, eps, generator)


def _errors(after: list[Tensor], before: list[Tensor]) -> dict[int, float]:
    """By position. A detector may keep one box more or less, and those outputs are passed over."""
    pairs = enumerate(zip(after, before, strict=False))
    return {index: relative_error(new, old) for index, (new, old) in pairs if new.shape == old.shape and old.numel()}
