"""The edited model as a fresh instance of its library's own class, which needs nothing of this package."""

import copy
import importlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.channels.analysis import Kept
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.integrations import configs
from workbench.integrations.configs.building import Architecture, build, plain_settings, reloaded_config
from workbench.integrations.configs.fields import GENERATION, config_of, fields
from workbench.integrations.configs.per_layer import per_layer_values
from workbench.integrations.configs.search import search
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.structure.experts import counts_experts
from workbench.model.structure.size_attributes import looks_like_width
from workbench.model.structure.tree import Tree, is_saved, join
from workbench.saving.pretrained.layers import PlainTensors, same_activation
from workbench.saving.pretrained.obstacles import Inexpressible
from workbench.saving.pretrained.padding import cost_note, padded, plan_padding

_ACTIVATIONS = {"transformers": "transformers.activations", "diffusers": "diffusers.models.activations"}


@dataclass
class PlainModel:
    """The tensors of `model` may share memory with the live model's, so they are never written in place."""

    model: Any
    sources: dict[str, Tensor] = field(default_factory=dict)  # the live tensor, where only padding has changed it
    placed: Kept = field(default_factory=dict)  # by padded tensor and axis, where the live values are
    notes: list[str] = field(default_factory=list)

    @property
    def library(self) -> str:
        return library_of(type(self.model))


def library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def plain_model(model: nn.Module, example: Example) -> PlainModel:
    """`model` is one that a config builds, and is left alone. Raises `Inexpressible` if no config can describe it."""
    ours = Architecture(model)
    blank = _with_our_settings(_blank(model), ours)
    found = PlainTensors(ours, Architecture(blank))
    tensors, notes, placed = found.tensors, found.notes(), Kept()
    _untie(blank, tensors)
    blank = _rebuilt(blank, {})
    if shapes := _narrower(tensors, Architecture(blank)):
        context = ModelContext(_filled(blank, tensors, {}), example.inputs, example.forward)
        values, placed = plan_padding(context, shapes)
        blank = _rebuilt(blank, values)
        if values := per_layer_values(blank, _narrower(tensors, Architecture(blank))):
            blank = _rebuilt(blank, values)
            notes.append(f"The config has a width for each block in {quoted(values)}.")
    plain = _filled(blank, tensors, placed)
    _compare_settings(found.modules, Architecture(plain), is_resized=bool(shapes))
    if (generation := vars(model).get(GENERATION)) is not None:
        vars(plain)[GENERATION] = copy.deepcopy(generation)
    live, built = {id(slot.tensor) for slot in ours.tensors.values()}, Architecture(plain).shapes
    placed = {
        name: {dim: indices for dim, indices in axes.items() if len(indices) != built[name][dim]}  # type: ignore[index]
        for name, axes in placed.items()
        if name in tensors and tensors[name].shape != built[name]
    }
    sources = {name: tensor for name, tensor in tensors.items() if id(tensor) in live}
    return PlainModel(plain, sources, placed, notes + cost_note(plain, shapes))


def _blank(model: nn.Module) -> nn.Module:
    """Of the library's own class, where the model's is a subclass."""
    kind = next(each for each in type(model).__mro__ if library_of(each) in _ACTIVATIONS)
    if kind.__name__.endswith(("PreTrainedModel", "Mixin")):
        raise WorkbenchError(
            f"Nothing was written: {type(model).__name__} is no class of {library_of(kind)}, so loading it takes its "
            "own code. Use wb.save() or wb.export()."
        )
    try:
        return build(model, reloaded_config(model, {}), kind=kind)
    except Exception as error:
        raise Inexpressible(f"Building it from its config fails ({describe_error(error)}).") from error


def _rebuilt(blank: nn.Module, values: dict[str, Any]) -> nn.Module:
    return build(blank, reloaded_config(blank, values))


def _with_our_settings(blank: nn.Module, ours: Architecture) -> nn.Module:
    """Another activation function, or a number of experts that the config did not get while widths were uneven."""

    def other_layers(built: Architecture) -> list[nn.Module]:
        pairs = ((ours.layers[p].module, each.module) for p, each in built.layers.items() if p in ours.layers)
        return [own for own, theirs in pairs if type(own) is not type(theirs) and not same_activation(own, theirs)]

    def other_sizes(built: Architecture) -> list[tuple[int, int]]:
        shapes = ((shape or (), ours.shapes.get(name) or ()) for name, shape in built.shapes.items())
        return [(old, new) for pair in shapes for old, new in zip(*pair, strict=False) if old != new]

    present = Architecture(blank)
    layers, sizes = {repr(each): each for each in other_layers(present)}.values(), other_sizes(present)
    known = getattr(importlib.import_module(_ACTIVATIONS[library_of(type(blank))]), "ACT2CLS", {})
    names = [name for name in known if any(_is_activation(each, known[name]) for each in layers)]
    choices: dict[str, list[Any]] = {}
    for name, value in fields(config_of(blank)).items():
        if isinstance(value, str) and value in known:
            choices[name] = [value, *(each for each in names if each != value)]
        elif type(value) is int and counts_experts(name.rpartition(".")[2]):
            choices[name] = [value, *{new for old, new in sizes if old == value}]
    if not (choices := {name: options for name, options in choices.items() if len(options) > 1}):
        return blank
    found = search(Tree(blank).root, choices, lambda built: len(other_layers(built)) + len(other_sizes(built)))
    return _rebuilt(blank, found.values)


def _is_activation(module: nn.Module, entry: Any) -> bool:
    kind, options = entry if isinstance(entry, tuple) else (entry, {})
    # Some have parameters, and warn when they are made.
    return not module._parameters and "xielu" not in kind.__name__.lower() and same_activation(module, kind(**options))


def _untie(blank: nn.Module, tensors: dict[str, Tensor]) -> None:
    """A merged adapter may have changed one side of a tie."""
    tree = Tree(blank)
    for first, *others in tree.aliases.values():
        for slot in (slot for slot in others if is_saved(slot)):
            if not _is_same(tensors[first.name], tensors[slot.name]):
                for each in (first, slot):
                    configs.untie_embeddings(tree.layers[each.path], Journal(blank))


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second.to(first.device))


def _narrower(tensors: dict[str, Tensor], built: Architecture) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(each.shape) for name, each in tensors.items() if each.shape != built.shapes[name]}
    for name, shape in shapes.items():
        room = tuple(built.shapes[name] or ())
        if len(shape) != len(room) or any(size > limit for size, limit in zip(shape, room, strict=True)):
            raise Inexpressible(f"{name!r} has the shape {shape}, where it builds {room}.", name)
    return shapes


def _filled(blank: nn.Module, tensors: dict[str, Tensor], placed: Kept) -> nn.Module:
    """Only what the class ties shares memory, since the libraries refuse to write any other sharing."""
    model = build(blank, reloaded_config(blank, {}), buffers=True).eval()
    used: set[tuple[torch.device, int]] = set()
    for slots in Tree(model).aliases.values():
        shared: tuple[Tensor, Tensor] | None = None
        for slot in filter(is_saved, slots):
            given = tensors[slot.name]
            if shared is None or not _is_same(shared[0], given):
                values = padded(given.detach(), slot.tensor.shape, placed.get(slot.name)).cpu()
                place = (values.device, values.untyped_storage().data_ptr())
                values = values.clone() if place in used else values
                used.add(place)
                shared = given, nn.Parameter(values, False) if slot.is_parameter else values
            holder: Any = slot.module._parameters if slot.is_parameter else slot.module._buffers
            holder[slot.key] = shared[1]
    return model


def _compare_settings(ours: dict[str, nn.Module], built: Architecture, *, is_resized: bool) -> None:
    """Short inputs would not show a wrong sliding window, nor a run without a cache a wrong layer_idx."""
    for path, module in ours.items():
        own = plain_settings(module) if any(part.isdecimal() for part in path.split(".")) else {}
        for name, value in plain_settings(built.layers[path].module).items():
            is_width = looks_like_width(name) or "head" in name or "group" in name
            if own.get(name, value) != value and not (is_resized and is_width):
                raise Inexpressible(f"{join(path, name)!r} is {own[name]!r}, where it builds {value!r}.", path)
