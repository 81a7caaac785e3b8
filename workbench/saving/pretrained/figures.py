"""Size, speed and metric of the unedited model, and of the one that was loaded back."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.analysis.measure.latency import time_beside
from workbench.analysis.measure.metric import metric_of, value_text
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import bytes_text, seconds_text, short_number
from workbench.editing.editor import Editor
from workbench.editing.quality import monitor_of
from workbench.integrations.configs.building import build
from workbench.integrations.configs.fields import with_values
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.tree import Tree, device_of, is_saved
from workbench.surgery.lineage import lineage_of
from workbench.tensors.chunks import element_count

UNKNOWN = "not measured"
_PACKING = ("weight_scale", "weight_zero_point", "weight_shape")  # compressed-tensors makes parameters of them
_NOISE = 4099  # a prime, so that no two rows are alike


class Figure(NamedTuple):
    name: str
    before: str
    after: str


def measure(
    context: ModelContext, editor: Editor | None, path: str, loaded: nn.Module, example: Example, size: int
) -> list[Figure]:
    """`path` is that of the library's model within the context's. `size` is the bytes of the files of weights."""
    lineage = lineage_of(context.model)
    with suppress(torch.OutOfMemoryError):
        loaded.to(device_of(context.model))
    after, before, seconds = Snapshot(loaded, faithful=True), [UNKNOWN, UNKNOWN], [UNKNOWN]
    with suppress(Exception):  # it may not fit in memory, or not take the inputs of the edited model
        unedited = _unedited(loaded, lineage.baseline.configs[path])
        count, stored = _sizes(unedited)
        before = [short_number(count), bytes_text(stored)]
        seconds = list(map(seconds_text, time_beside(Snapshot(unedited, faithful=True), after, example)))
    if seconds == [UNKNOWN]:
        seconds.append(seconds_text(time_beside(after, after, example).after))
    figures = [
        Figure("Parameters", before[0], short_number(_sizes(loaded)[0])),
        Figure("Weights", before[1], bytes_text(size)),
        Figure(f"One forward pass ({next(loaded.parameters()).device.type.upper()})", *seconds),
    ]
    if (metric := metric_of(context)) is not None:
        saw_every_edit = editor is not None and len(editor.recipe()) == len(lineage.edits)
        start, value = monitor_of(editor).unedited if editor and saw_every_edit else math.nan, math.nan
        with suppress(WorkbenchError):
            value = metric(loaded)
        texts = (UNKNOWN if math.isnan(each) else value_text(metric.name, each) for each in (start, value))
        figures.append(Figure(metric.name, *texts))
    return figures


def _unedited(loaded: Any, config: Any) -> nn.Module:
    """The first architecture, with stand-in weights: size and time do not need the values, which may be gone."""
    model, spare = build(loaded, with_values(config, {}), buffers=True), dict(loaded.named_parameters())
    noise = 0.02 * torch.randn(_NOISE, generator=torch.Generator().manual_seed(0), device="cpu")
    for first, *others in Tree(model).aliases.values():
        values, own = first.tensor, spare.get(first.name)
        if first.is_parameter and own is not None and (own.shape, own.dtype) == (values.shape, loaded.dtype):
            values = own
        elif first.is_parameter:
            tiled = noise.to(loaded.device, loaded.dtype).repeat(values.numel() // _NOISE + 1)
            values = nn.Parameter(tiled[: values.numel()].view(values.shape), False)
        elif values.is_floating_point() and is_saved(first):
            values = values.to(loaded.dtype)
        for slot in (first, *others):
            setattr(slot.module, slot.key, values)
    return model.to(device_of(loaded)).eval()


def _sizes(model: nn.Module) -> tuple[int, int]:
    """Parameters, and the bytes of the state dict."""
    slots: list[Any] = [slots[0] for slots in Tree(model).aliases.values() if is_saved(slots[0])]
    count = sum(element_count(slot.tensor) for slot in slots if slot.is_parameter and slot.key not in _PACKING)
    return count, sum(element_count(slot.tensor) * slot.tensor.dtype.itemsize for slot in slots)
