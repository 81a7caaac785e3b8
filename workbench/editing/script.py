"""A history as a Python script."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from workbench.editing import provenance
from workbench.editing.recipe import Step
from workbench.model.running.example import Example
from workbench.surgery.edit import EDITS, effects_of
from workbench.surgery.python_code import Code, call, identifier, literal


def script(entries: Sequence[Sequence[Step]], example: Example | None) -> str:
    """Python that repeats the steps on a variable `model`. Each inner sequence is one step of undo."""
    lines = [_as_one_step([_with_weights(step) for step in steps]) for steps in entries]
    calibrated = [any(EDITS[step.edit].needs_calibration(step.request) for step in steps) for steps in entries]
    if any(calibrated):  # batches with token ids have to be there when the ids change
        renumbered = (any(effects_of(step).renumbers_calibration for step in steps) for steps in entries)
        calibrated = list(map(any, zip(calibrated, renumbered, strict=True)))
    if any(calibrated):  # no earlier, since calibration changes what `slim` does by default
        lines.insert(calibrated.index(True), "wb.calibrate(batches)")
    body = "\n".join(lines)
    steps = [step for steps in entries for step in steps]
    setup = []
    named = {identifier(name) for step in steps for name in step._callables}
    own = {name for name in named if re.search(rf"(?<![.\w/+\"]){name}\b", body)}
    own -= set(re.findall(r"^ *(\w+) = ", body, re.M))
    if any(EDITS[step.edit].relied_on_inputs(step.result) for step in steps) and example is not None:
        made = None if example.forward else _inputs_code(example.inputs)
        need_values = any(effects_of(s).kept_tokens or EDITS[s.edit].fits_to_inputs(s.request, s.result) for s in steps)
        if made and "torch.rand" in made and need_values:
            made = None  # random ones of the same shape would give another result
        setup += [f"inputs = {made}"] if made else []
        own |= set() if made else {"inputs", "forward"} if example.forward else {"inputs"}
        setup.append(f"wb = workbench.Workbench(model, inputs{', forward=forward' if example.forward else ''})")
    else:
        setup.append("wb = workbench.Workbench(model)")
    own |= {"batches"} if any(calibrated) else set()
    if own:
        setup.insert(0, f"# Define these first: {', '.join(sorted(own))}")
    text = "\n".join([*setup, body]).rstrip()
    imports = [
        line
        for line, used in (
            ("import base64", "base64."),
            ("from collections import OrderedDict", "OrderedDict("),
            ("import safetensors.torch", "safetensors.torch."),
            ("import torch", "torch."),
            ("import workbench", ""),
            ("from torch import nn", "nn."),
        )
        if used in text
    ]
    return "\n".join([*imports, "", text, ""])


def entry_code(steps: Sequence[Step]) -> str:
    return _as_one_step([step.code for step in steps])


def _with_weights(step: Step) -> str:
    setup = (*provenance.setup_code(step.request, step.weights), *EDITS[step.edit].setup_code(step.request))
    return "\n".join([*setup, step.code])


def _as_one_step(codes: Sequence[str]) -> str:
    lines = "\n".join(codes)
    return lines if len(codes) == 1 else f"with wb.transaction():\n{textwrap.indent(lines, '    ')}"


def _inputs_code(value: Any) -> str | None:
    """Source for inputs of the same shapes, or None if they hold something other than tensors and plain values."""
    if isinstance(value, Tensor):
        dtype = {"dtype": Code(str(value.dtype))}
        if value.is_floating_point() or value.is_meta:
            return call("torch.randn" if value.is_floating_point() else "torch.ones", [tuple(value.shape)], dtype)
        if value.numel() <= 512:  # token ids and masks have to be valid
            return call("torch.tensor", [value.tolist()], dtype)
        return call("torch.randint", [int(value.min()), int(value.max()) + 1, tuple(value.shape)], dtype)
    if isinstance(value, Mapping | list | tuple):
        parts = [_inputs_code(item) for item in (value.values() if isinstance(value, Mapping) else value)]
        if None in parts:
            return None
        codes = [Code(part) for part in parts]
        if isinstance(value, Mapping):
            return literal(dict(zip(value, codes, strict=True)))
        return literal(codes if isinstance(value, list) else tuple(codes))
    return literal(value) if value is None or isinstance(value, bool | int | float | str) else None
