"""A description of every layer, by which `restore` repeats changes that were made by hand and checks its result.

A layer is described by its `class`, `settings`, `children` and `tensors`, by whether it has `hooks`, and, if it is one
of torch.nn, by a `blueprint`. Equal descriptions are stored once.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from workbench.model.journal import Journal
from workbench.model.structure.tree import Layer, Tree, device_of, is_saved, join, unwrap
from workbench.saving.settings import is_stock, settings_of
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.placement import seeded
from workbench.tensors.chunks import shape_of

Description = dict[str, Any]
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def describe_layers(tree: Tree) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    kinds, paths = list[Description](), {}
    for path, layer in tree.layers.items():
        description = _describe(layer)
        key = repr((description, [shape_of(slot.tensor) for slot in layer.tensors]))
        paths[path] = numbers.setdefault(key, len(kinds))
        if paths[path] == len(kinds):
            kinds.append(description | {"blueprint": _blueprint(layer.module)})
    return {"kinds": [{key: part for key, part in kind.items() if part} for kind in kinds], "paths": paths}


def _describe(layer: Layer) -> Description:
    module = layer.module
    return {
        "class": _class_of(module),
        "settings": settings_of(module),
        "children": [child.name for child in layer.children if child.name in module._modules],
        "tensors": {slot.key: slot.is_parameter for slot in layer.tensors if is_saved(slot)},
        "hooks": bool(module._forward_hooks or module._forward_pre_hooks),
    }


def _class_of(module: nn.Module) -> str:
    """The name that it prints, which tells a quantized Linear from a plain one. Scripting keeps it."""
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else module._get_name()


def _blueprint(module: nn.Module) -> blueprints.Blueprint | None:
    if type(module) in _CONTAINERS:  # their children have descriptions of their own
        return None if module._forward_hooks or module._forward_pre_hooks else {"layer": type(module).__name__}
    return blueprints.describe(module)


def by_path(layers: Mapping[str, Any]) -> dict[str, Description]:
    return {path: layers["kinds"][number] for path, number in layers.get("paths", {}).items()}


def differences(saved: Mapping[str, Description], tree: Tree) -> Iterator[str]:
    """Settings that only one side has do not count: another version of a library may have other attributes."""
    for path, layer in tree.layers.items():
        if (wanted := saved.get(path)) is None:
            continue  # its parent's children differ
        found, where = _describe(layer), repr(path) if path else "the model"
        if found["class"] != wanted["class"]:
            yield f"{where} was saved as a {wanted['class']}, and is a {found['class']}"
        elif found["children"] != (children := wanted.get("children", [])):
            yield f"{where} was saved with the layers {children}, and has {found['children']}"
        for name, value in _other_settings(wanted, found["settings"]).items():
            yield f"{where} was saved with {name}={_shown(value)}, and has {name}={_shown(found['settings'][name])}"


def _other_settings(saved: Description, found: Mapping[str, Any]) -> dict[str, Any]:
    both = ((name, value) for name, value in saved.get("settings", {}).items() if name in found)
    return {
        name: value for name, value in both if value != found[name] and json.dumps(value) != json.dumps(found[name])
    }


def _shown(value: Any) -> str:
    return str(value["function"]) if isinstance(value, dict) else repr(value)


class Mender:
    """Makes a model's layers as they were saved, where data is enough for that. `differences` finds what is left."""

    def __init__(self, saved: Mapping[str, Description], journal: Journal) -> None:
        self._saved, self._journal = saved, journal
        self._device = device_of(journal.model)

    def mend(
        self, module: nn.Module, path: str, above: tuple[nn.Module, ...] = (), spare: list[nn.Module] | None = None
    ) -> None:
        """`spare` are layers that have lost their place, and may have one among the children."""
        module, saved = unwrap(module), self._saved[path]
        if _class_of(module) != saved["class"]:
            return
        self._set_settings(module, saved)
        # A child that is also an ancestor is no layer of the tree.
        above = (*above, module)
        present = {k: v for k, v in module._modules.items() if v is not None and not any(v is each for each in above)}
        wanted = {key: self._saved[join(path, key)] for key in saved.get("children", ())}
        fitting = {k: v for k, v in present.items() if k in wanted and _class_of(unwrap(v)) == wanted[k]["class"]}
        spare = [] if spare is None else spare
        spare += [child for key, child in present.items() if key not in fitting]
        children = {key: fitting[key] if key in fitting else self._found(each, spare) for key, each in wanted.items()}
        # A hook may be what uses a layer or a tensor that was added, and no file can hold a hook.
        if not saved.get("hooks"):
            self._set_tensors(module, saved)
        if list(children.items()) != list(present.items()) and None not in children.values():
            if list(children) == list(present):
                self._journal.set_children(module, {**module._modules, **children})
            elif not saved.get("hooks"):
                others = {key: child for key, child in module._modules.items() if key not in present | children}
                self._journal.set_children(module, {**children, **others})
        for key, child in children.items():
            if child is not None:
                self.mend(child, join(path, key), above, None if key in fitting else spare)

    def _found(self, saved: Description, spare: list[nn.Module]) -> nn.Module | None:
        for index, module in enumerate(spare):
            if _class_of(unwrap(module)) == saved["class"]:
                return spare.pop(index)
        if "blueprint" not in saved:
            return None
        with seeded(0, ""):
            return blueprints.build(saved["blueprint"]).to(self._device)

    def _set_settings(self, module: nn.Module, saved: Description) -> None:
        """A file may not name a function, or put text into a layer whose code we do not know: text can name code."""
        found = settings_of(module)
        for name, value in _other_settings(saved, found).items():
            is_text = '"' in json.dumps([value, found[name]])
            if not is_text or (is_stock(module) and not isinstance(value, dict) and not isinstance(found[name], dict)):
                holder, _, last = name.rpartition(".")
                owner = vars(module)[holder] if holder else module
                as_tuple = isinstance(value, list) and not isinstance(getattr(owner, last), list)
                self._journal.set_attribute(owner, last, tuple(value) if as_tuple else value)

    def _set_tensors(self, module: nn.Module, saved: Description) -> None:
        """New ones are empty until their values are loaded."""
        wanted = saved.get("tensors", {})
        for is_parameter, table in ((True, module._parameters), (False, module._buffers)):
            own: Any = table
            for key, tensor in list(own.items()):
                if tensor is not None and key not in wanted and key not in module._non_persistent_buffers_set:
                    self._journal.set_item(own, key, None)
            for key in wanted:
                if wanted[key] is is_parameter and getattr(module, key, None) is None and key not in vars(module):
                    empty = torch.empty(0, device=self._device)
                    self._journal.set_item(own, key, nn.Parameter(empty) if is_parameter else empty)
