"""What layers put out on the example inputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.analysis.measure.feature_maps import FeatureMaps
from workbench.base.errors import WorkbenchError, quoted
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.observing import observing, unfused_attention
from workbench.tensors.chunks import require_values

BINS = 80


@dataclass(frozen=True)
class OutputSummary:
    """Of a layer's first call. The histogram is of the finite values other than zero."""

    shape: tuple[int, ...]
    mean: float
    std: float
    zeros: float  # as a share
    not_finite: int
    channels: int
    dead: list[int]  # the channels that are zero everywhere
    counts: list[int]
    edges: list[float]


def measure_activations(context: ModelContext, paths: Sequence[str]) -> dict[str, OutputSummary]:
    """For each of the layers that runs and returns a tensor. One run serves all, and no output is kept."""
    example, tree = context.require_example("Showing activations"), context.tree()
    trace = context.trace(tree)
    assert trace is not None
    maps, found = FeatureMaps(tree, trace), dict[str, OutputSummary]()
    places: dict[int, list[str]] = {}  # for each module, its path at each call
    for path in trace.run_order:
        places.setdefault(id(tree.layers[path].module), []).append(path)

    def note(calls: list[str], module: Any, args: Any, output: Any) -> None:
        path = calls.pop(0) if calls else None
        if path in wanted and path not in found and (tensors := output_tensors(output)):
            require_values(path, tensors[0])
            found[path] = _summary(tensors[0], maps.channel_axis(path, tensors[0].shape))

    wanted = set(paths)
    with observing(context.model), unfused_attention():
        for module in {tree.layers[path].module for path in wanted.intersection(trace.run_order)}:
            module.register_forward_hook(functools.partial(note, places[id(module)]))
        example.call(tree.root.module)
    if not found:
        raise WorkbenchError(f"{quoted(paths)} gives no output on the example inputs. Pick a layer that is called.")
    return {path: found[path] for path in paths if path in found}


def _summary(output: Tensor, axis: int | None) -> OutputSummary:
    values = (output.abs() if output.is_complex() else output).float().cpu()
    finite, alive = values[values.isfinite()], values != 0
    by_channel = alive.reshape(1, -1) if axis is None else alive.movedim(axis, 0).flatten(1)
    counts, edges = torch.histogram(finite[finite != 0].double(), BINS)
    return OutputSummary(
        shape=tuple(output.shape),
        mean=float(finite.mean()),
        std=float(finite.std(correction=0)) if len(finite) else float("nan"),
        zeros=1 - int(alive.sum()) / max(values.numel(), 1),
        not_finite=values.numel() - len(finite),
        channels=len(by_channel),
        dead=(~by_channel.any(1)).nonzero().flatten().tolist(),
        counts=counts.long().tolist(),
        edges=edges.tolist(),
    )
