"""Giving a model the class-dependent layers, tensors and counts of one that its library has just built."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.base.torch_private import registered
from workbench.integrations import configs
from workbench.integrations.configs.building import Architecture
from workbench.integrations.fresh_heads import ClassDependent
from workbench.model.journal import Journal
from workbench.model.structure import kinds
from workbench.model.structure.heads import output_width
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.placement import put_in_place, seeded
from workbench.tensors.deferred import Given, deferred_of

_PEFT_ORIGINAL, _PEFT_COPIES, _PEFT_BASE = "original_module", "modules_to_save", "base_layer"


def places_of(found: ClassDependent, tree: Tree) -> dict[str, list[Layer]]:
    """Where the model has each class-dependent layer, by its library's name. Empty if it has none of them."""
    ours, places, missing = Architecture(found.owner.module), {}, []
    for path in dict.fromkeys(name.rpartition(".")[0] for name in found.tensors):
        if path not in ours.layers:
            missing.append(path)
        elif not (found.counts_tokens and kinds.is_embedding(ours.layers[path].module)):
            places[path] = list(_with_copies(_in_tree(ours.layers[path], found, tree), tree))
    if missing and places:
        raise WorkbenchError(
            f"Cannot tell what depends on the number of classes: a {type(found.owner.module).__name__} has a layer "
            f"{missing[0]!r} that does, and this model lacks it. Name the layers to replace with target=."
        )
    return places


def _in_tree(layer: Layer, found: ClassDependent, tree: Tree) -> Layer:
    return tree.layers[join(found.owner.path, layer.path).rstrip(".")]


def _with_copies(layer: Layer, tree: Tree) -> Iterator[Layer]:
    """peft runs a copy of each module that it trains whole, and wraps each layer that it adapts."""
    yield layer.parent if layer.name == _PEFT_BASE and layer.parent else layer
    wrapper, original, rest = layer.path.partition(f".{_PEFT_ORIGINAL}")
    if original and (copies := tree.layers.get(f"{wrapper}.{_PEFT_COPIES}")):
        yield from (tree.layer(copy.path + rest) for copy in copies.children)


def install(found: ClassDependent, num_classes: int, seed: int, tree: Tree, journal: Journal) -> dict[str, nn.Module]:
    """Returns the new layers by path."""
    with seeded(seed, found.owner.path):
        fresh = found.fresh(num_classes)
    ours, made = Architecture(found.owner.module), dict[str, nn.Module]()
    for path, places in places_of(found, tree).items():
        built = fresh.layers[path].module
        for number, place in enumerate(places):
            if not (kinds.is_quantizable(built) or kinds.is_embedding(built)):
                for slot in fresh.layers[path].tensors:
                    if join(path, slot.key) in found.tensors and join(path, slot.key) in ours.tensors:
                        _set_tensor(place, slot.key, slot.tensor, tree, journal)
                continue
            place = _scoring_layer(place)
            twins = (made[each] for each in tree.places[id(place.module)] if each in made)
            with seeded(seed, place.path):
                made[place.path] = next(twins, None) or _fitted(built, place, own=number > 0)
            put_new_layer(place, made[place.path], tree, journal)
            if _PEFT_ORIGINAL in place.path.split("."):
                made.pop(place.path).requires_grad_(False)
    _tie_biases(made, tree, journal)
    for path, name in found.attributes:
        value = vars(fresh.layers[path].module)[name]
        module = ours.layers[path].module if path in ours.layers else None
        if module is None or kinds.is_quantizable(module) or kinds.is_embedding(module):  # those have been replaced
            continue
        if vars(module).get(name, value) != value:
            journal.set_attribute(module, name, value)
    configs.set_count(found.owner, found.fields, num_classes, journal)
    return made


def _tie_biases(made: dict[str, nn.Module], tree: Tree, journal: Journal) -> None:
    """BERT's head holds its decoder's bias a second time. Untied, that one would get no gradient, which DDP refuses."""
    for path, new in made.items():
        old, bias = tree.tensors.get(join(path, "bias")), registered(new._parameters, "bias")
        for other in tree.aliases[id(old.tensor)] if old and bias is not None else ():
            if not kinds.is_quantizable(other.module):
                journal.set_attribute(other.module, other.key, bias)


def _scoring_layer(place: Layer) -> Layer:
    """Of several layers that stand where the library has one, the last. An adapted layer goes with its adapter."""
    if kinds.is_leaf(place) or _PEFT_BASE in place.module._modules:
        return place
    if inside := [each for each in place.walk() if kinds.is_quantizable(each.module)]:
        return inside[-1]
    raise WorkbenchError(f"'{place.path}' is a {type(place.module).__name__}. A head must be a linear or conv layer.")


def _fitted(built: nn.Module, place: Layer, *, own: bool) -> nn.Module:
    """The library's layer. It is built again where an edit has changed its input, or for a copy of its `own`."""
    old = place.module
    blueprint = blueprints.describe(built)
    if kinds.is_quantizable(old) and kinds.is_quantizable(built) and blueprint is not None:
        blueprint = resized(place, output_width(built)) if _input(old) != _input(built) else blueprint
        own = own or _input(old) != _input(built)
    if not own or blueprint is None:
        return built
    new = blueprints.build(blueprint)
    for key, parameter in built.named_parameters():
        if (ours := registered(new._parameters, key)) is not None and ours.shape == parameter.shape:
            ours.data.copy_(parameter.detach())
    return new


def _input(layer: nn.Module) -> tuple[object, ...]:
    return tuple(getattr(layer, name, None) for name in ("in_features", "in_channels", "kernel_size"))


def resized(head: Layer, outputs: int) -> blueprints.Blueprint:
    """The blueprint of this linear or conv layer with another number of outputs."""
    old: Any = head.module
    if not kinds.is_quantizable(old) or getattr(old, "transposed", False):
        raise WorkbenchError(f"'{head.path}' is a {type(old).__name__}. A head must be a linear or conv layer.")
    if nn.parameter.is_lazy(old.weight):
        raise WorkbenchError(f"'{head.path}' is lazy, so its input width is unknown. Run the model once first.")
    bias = old.bias is not None
    if kinds.is_linear(old):
        width = old.weight.shape[kinds.input_axis(old)]
        return {"layer": "Linear", "arguments": {"in_features": width, "out_features": outputs, "bias": bias}}
    options = {name: getattr(old, name) for name in ("in_channels", "kernel_size", "stride", "padding", "dilation")}
    return {
        "layer": f"Conv{len(options['kernel_size'])}d",
        "arguments": {**options, "out_channels": outputs, "bias": bias},
    }


def put_new_layer(place: Layer, new: nn.Module, tree: Tree, journal: Journal) -> None:
    """In a model whose weights are still in their file, the new layer's values are kept for the save."""
    is_planned = any(map(deferred_of, tree.parameters.values()))
    drawn = [(tensor, Given(tensor)) for tensor in new.parameters() if is_planned and not tensor.is_meta]
    put_in_place(place, new, tree, journal)
    for tensor, values in drawn:
        journal.defer(tensor, values)


def _set_tensor(place: Layer, key: str, fresh: Tensor, tree: Tree, journal: Journal) -> None:
    """One that belongs to no layer of its own, such as a loss's class weights or a bias beside the head."""
    old = tree.tensors[join(place.path, key)]
    new = fresh.detach().to(old.tensor, copy=True)
    if old.is_parameter:
        new = nn.Parameter(new, fresh.requires_grad)
    journal.set_attribute(place.module, key, new)
    if deferred_of(old.tensor) is not None:
        journal.defer(new, Given(fresh.detach().to(old.tensor.dtype)))
