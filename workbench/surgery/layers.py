"""Plain functions for finding your way around a model."""

from collections.abc import Iterator

from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree


def select(model: nn.Module, *targets: Target, exclude: Target | None = None) -> Selection:
    """What all the targets have in common, less `exclude`. With no target, the whole model."""
    return ModelContext(model).select(*targets, exclude=exclude)


def get_layer(model: nn.Module, path: str) -> nn.Module:
    """The module at a path. The empty path is the model."""
    return Tree(model).layer(path).module


def set_layer(model: nn.Module, path: str, module: nn.Module) -> nn.Module:
    """Put a module at a path just as it is, and return the one that was there. `replace` also fits it in."""
    layer = Tree(model).layer(path)
    if layer.parent is None or layer.holder is None:
        raise WorkbenchError("The model itself cannot be replaced in place. Name a layer inside it.")
    if not isinstance(module, nn.Module):
        raise WorkbenchError(f"'{path}' can only be set to a torch.nn.Module, not to a {type(module).__name__}.")
    layer.holder._modules[layer.key] = module
    return layer.module


def walk(model: nn.Module, *, depth_first: bool = False, include_root: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with its path: parents before their children, or with `depth_first` after them."""
    seen: set[int] = set()

    def visit(layer: Layer) -> Iterator[tuple[str, nn.Module]]:
        if id(layer.module) in seen:
            return
        seen.add(id(layer.module))
        own = [(layer.path, layer.module)] if layer.parent or include_root else []
        yield from [] if depth_first else own
        for child in layer.children:
            yield from visit(child)
        yield from own if depth_first else []

    return visit(Tree(model).root)


def flatten(
    model: nn.Module,
    depth: int = 1,
    *,
    containers: type | tuple[type, ...] = (nn.Sequential, nn.ModuleList, nn.ModuleDict),
) -> list[tuple[str, nn.Module]]:
    """The model's children, with `containers` opened up to `depth` levels. `containers=nn.Module` opens anything."""

    def opened(parent: Layer, levels: int) -> Iterator[tuple[str, nn.Module]]:
        for layer in parent.children:
            if levels and layer.children and isinstance(layer.module, containers):
                yield from opened(layer, levels - 1)
            else:
                yield layer.path, layer.module

    return list(opened(Tree(model).root, arguments.whole_number("depth", depth)))


def parameters_without_head(model: nn.Module) -> list[Tensor]:
    """Every parameter that something other than the classifier uses. An embedding tied to the head is among them."""
    tree = Tree(model)
    in_head = {slot.name for head in find_heads(tree) for slot in head.parameters()}
    return [p for p in tree.parameters.values() if any(slot.name not in in_head for slot in tree.aliases[id(p)])]
