"""A model's stages, for tapping features by index."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from workbench.analysis.measure.feature_maps import FeatureMaps
from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.structure.blocks import Structure
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery.parts import is_callable_layer


def feature_info_stages(tree: Tree) -> dict[str, Mapping[str, Any]]:
    """What a model says of its own stages in a timm-style `feature_info`, by path."""
    info = getattr(tree.root.module, "feature_info", None)
    listed = getattr(info, "info", info)
    if not isinstance(listed, list) or not all(isinstance(each, Mapping) for each in listed):
        return {}
    return (
        {each["module"]: each for each in listed}
        if all(e.get("module") and e["module"] in tree.layers for e in listed)
        else {}
    )


def stage_paths(context: ModelContext) -> list[str]:
    """The stages that the model states. Else the last layer at each resolution, or, with only one, each block."""
    tree = context.tree()
    if stated := feature_info_stages(tree):
        return list(stated)
    context.require_example("Finding the stages of this model")
    trace = context.trace(tree)
    assert trace is not None
    maps, by_stride = FeatureMaps(tree, trace), dict[int, str]()
    position = {path: index for index, path in reversed(list(enumerate(trace.run_order)))}

    def strides_in(layer: Layer) -> set[int | None]:
        inside = (each.path for each in layer.walk() if len(trace.output_shapes.get(each.path, ())) > 2)
        return {maps.stride(path, trace.output_shapes[path]) for path in inside if maps.has_grid(path)} - {None}

    def visit(layer: Layer) -> None:
        inside = strides_in(layer)
        own = maps.stride(layer.path, trace.output_shapes[layer.path]) if maps.has_grid(layer.path) else None
        entering = maps.stride(layer.path, trace.input_shapes.get(layer.path, ()))
        if own is not None and layer.parent is not None and len(inside - {entering}) <= 1:
            if own >= max(by_stride, default=0):  # on the way down only, not in a decoder
                by_stride[own] = layer.path
            return
        for child in sorted(
            layer.children, key=lambda each: min(position.get(e.path, len(trace.run_order)) for e in each.walk())
        ):
            visit(child)

    visit(tree.root)
    blocks = [block.path for block in repeated_blocks(tree.root) if block.path in trace.output_shapes]
    if not (found := list(by_stride.values()) if len(by_stride) > 1 else blocks):
        raise WorkbenchError("This model has no stages to count: no change of resolution, no blocks. Name its layers.")
    return found


def repeated_blocks(layer: Layer) -> list[Layer]:
    """The blocks that are repeated under a layer. A stage, which is a run of blocks, gives its own."""
    structure = Structure()

    def within(parent: Layer) -> list[Layer]:
        found = []
        for child in structure.parts(parent):
            is_block = child in structure.repeated(parent) or (
                structure.is_list(parent) and structure.matrices(child) > 1 and not structure.has_stack(child)
            )
            whole = is_block and structure.is_composite(child) and is_callable_layer(child.module)
            found += [child] if whole and not structure.is_stage(child) else within(child)
        return found

    return within(layer)


def tapped_layer(layer: Layer, run_order: Sequence[str] | None) -> Layer:
    """The layer whose output stands for this one: itself, or the last member of a list that is never called whole."""
    is_list = isinstance(layer.module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and layer.children
    if is_callable_layer(layer.module) if run_order is None else layer.path in run_order:
        return layer
    if not is_list:
        raise WorkbenchError(f"'{layer.path}' is not called when the model runs, so it has no output. Name another.")
    return tapped_layer(layer.children[-1], run_order)
