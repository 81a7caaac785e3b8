"""Keeps a transformers config true, where it can describe the edited model.

No field is known by name. Candidates are found by value, and a config is accepted only if the model that it builds
has our shapes and, given our weights, our output.
"""

import copy
import functools
import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from workbench.base.errors import describe_error
from workbench.model.running.sandbox import RunnableModel, sandbox, tensors_in
from workbench.model.structure.size_attributes import Sizes, own_sizes
from workbench.model.structure.tree import Layer, Tree, join
from workbench.tensors.chunks import shape_of
from workbench.tensors.comparing import relative_error

_MOST_BUILDS = 40
_SAME = 1e-6  # the same operators on the same weights


@dataclass
class ConfigUpdate:
    """Either what to set so that the config describes the model, or why no config can."""

    values: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the path of a module that holds the config
    sizes: dict[str, Sizes] = field(default_factory=dict)
    obstacle: str = ""


def configured(tree: Tree) -> list[Layer]:
    """The outermost layers that are saved and rebuilt through a config."""
    found, pending = [], [tree.root]
    while pending:
        layer = pending.pop()
        config = vars(layer.module).get("config")
        if hasattr(type(layer.module), "from_pretrained") and hasattr(config, "from_dict"):
            found.append(layer)
        else:
            pending += reversed(layer.children)
    return found


def config_fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every public field, with those of nested configs under dotted names."""
    for name, value in vars(config).items():
        if hasattr(value, "from_dict") and hasattr(value, "__dict__") and prefix.count(".") < 4:
            yield from config_fields(value, f"{prefix}{name}.")
        elif not name.startswith("_"):
            yield prefix + name, value


@contextmanager
def _quiet_and_weightless(buffers: bool) -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    level = logging.root.manager.disable
    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.device("cpu" if buffers else "meta"):
            yield
    finally:
        logging.disable(level)
        hook.remove()


def _with_values(config: Any, values: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for name, value in values.items():
        *route, last = name.split(".")
        setattr(functools.reduce(getattr, route, config), last, value)
    return config


def rebuild(model: nn.Module, values: Mapping[str, Any], *, buffers: bool = False) -> nn.Module:
    """The model, without weights, as loading would build it from its config with these values."""
    with _quiet_and_weightless(buffers):
        return type(model)(_with_values(model.config, values))


def undescribed(layer: Layer) -> list[str]:
    """The layers and parameters that loading through the config would not build as they now are."""
    try:
        built = Tree(rebuild(layer.module, {}))
    except Exception:  # a constructor that needs more than a config gives nothing to compare with
        return []
    ours, names = Tree(layer.module), []
    for path, part in ours.layers.items():
        kind = type(built.layers[path].module) if path in built.layers else type(None)
        # By name, since a parametrized layer has a class of its own.
        if kind.__name__ not in [base.__name__ for base in type(part.module).__mro__]:
            names.append(path)
    shapes = {name: slot.tensor.shape for name, slot in built.tensors.items()}
    names += [name for name, parameter in ours.parameters.items() if shapes.get(name) != shape_of(parameter)]
    return [join(layer.path, name) for name in names]


def rejection(error: BaseException) -> str:
    return f"it rejects the new sizes ({describe_error(error.__cause__ or error)})"


def search(
    layer: Layer,
    choices: Mapping[str, list[Any]],
    start: dict[str, int],
    mismatch: Callable[[nn.Module], tuple[float, str]],
    favoured: Collection[str] = (),
) -> tuple[dict[str, Any], str]:
    """Change one field at a time, from `start`, to bring the rebuilt model nearest to ours.

    `mismatch` says how far a model is from ours, and in what. Each field's first choice is its present value, which
    wins a tie unless the field is `favoured`. Returns the fields to change, and what is still wrong.
    """
    tried: dict[str, tuple[float, str]] = {}

    def distance(picks: dict[str, int]) -> float:
        key = repr(picks)
        if key not in tried and len(tried) < _MOST_BUILDS:
            try:
                tried[key] = mismatch(rebuild(layer.module, _values(choices, picks)))
            except Exception as error:
                tried[key] = math.inf, rejection(error)
        return tried.get(key, (math.inf, ""))[0]

    def descend(best: dict[str, int]) -> dict[str, int]:
        while True:
            before = distance(best)
            for name, options in choices.items():
                for pick in range(len(options)):
                    other, preferred = best | {name: pick}, pick > 0 if name in favoured else pick == 0
                    if distance(best) == 0 and not preferred:
                        continue
                    if distance(other) < distance(best) or (preferred and distance(other) == distance(best) < math.inf):
                        best = other
            if not 0 < distance(best) < before:
                return best

    best = descend(start)
    if distance(best) == math.inf:
        best = descend(dict.fromkeys(start, 0))
    values = _values(choices, best)
    if distance(best) > 0:
        return values, tried[repr(start if distance(start) == math.inf else best)][1]
    try:
        config = _with_values(layer.module.config, values)
        with _quiet_and_weightless(buffers=False):
            type(config).from_dict(config.to_dict())  # runs the checks that loading runs
    except Exception as error:
        return values, rejection(error)
    return values, ""


def _values(choices: Mapping[str, list[Any]], picks: Mapping[str, int]) -> dict[str, Any]:
    return {name: choices[name][pick] for name, pick in picks.items() if pick}


def disagreement(specimen: RunnableModel, layer: Layer, values: Mapping[str, Any]) -> str:
    """Run the rebuilt model on our weights. Says how it differs from ours, if it does."""
    try:
        twin, ours = rebuild(layer.module, values, buffers=True).eval(), Tree(layer.module).tensors
        for name, slot in Tree(twin).tensors.items():
            own = ours[name].tensor
            if slot.is_parameter:
                slot.module._parameters[slot.key] = own  # type: ignore[assignment]
            elif slot.key in slot.module._non_persistent_buffers_set:  # loading computes these afresh
                slot.module._buffers[slot.key] = slot.tensor.to(own)
            else:
                slot.module._buffers[slot.key] = own.detach().clone()
        _send_inputs_along(twin)
        with sandbox(specimen, {}):
            expected = tensors_in(specimen.run(), objects=True)
        with sandbox(specimen, {}):
            vars(layer.module).update(vars(twin))
            actual = tensors_in(specimen.run(), objects=True)
        if all(
            relative_error(left.to(right.device), right) <= _SAME for left, right in zip(actual, expected, strict=True)
        ):
            return ""
    except Exception as error:
        return f"the model that it would build fails ({describe_error(error)})"
    return "the model that it would build gives another output, as its code derives some value from a size"


def _send_inputs_along(model: nn.Module) -> None:
    """A model that is spread over devices has hooks that move each part's inputs. Its rebuilt twin needs them too."""

    def move(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    def devices_of(module: nn.Module) -> set[torch.device]:
        return {tensor.device for tensor in (*module.parameters(), *module.buffers())}

    for part in model.children() if len(devices_of(model)) > 1 else ():
        if len(devices := devices_of(part)) != 1:
            _send_inputs_along(part)
            continue
        for module in part.modules():  # a list of blocks is never called itself
            module.register_forward_pre_hook(functools.partial(move, next(iter(devices))), with_kwargs=True)


def adopt(layer: Layer, twin: nn.Module, values: Mapping[str, Any]) -> ConfigUpdate:
    """What makes the layer's configs and sizes those of its rebuilt twin. Parts may hold copies of the config."""
    update = ConfigUpdate({layer.path: dict(values)} if values else {})
    seen = {id(layer.module.config)}
    ours = Tree(layer.module).layers
    for path, theirs in Tree(twin).layers.items():
        if path not in ours:
            continue
        module, full_path = ours[path].module, join(layer.path, path).rstrip(".")
        own = own_sizes(module)
        if sizes := {n: v for n, v in own_sizes(theirs.module).items() if own.get(n, v) != v and n[0] != "_"}:
            update.sizes[full_path] = sizes
        config, other = vars(module).get("config"), vars(theirs.module).get("config")
        if hasattr(config, "from_dict") and hasattr(other, "from_dict") and id(config) not in seen:
            seen.add(id(config))
            present = dict(config_fields(config))
            differing = {n: v for n, v in config_fields(other) if isinstance(v, int | list) and present.get(n, v) != v}
            if differing := {name: value for name, value in differing.items() if not isinstance(value, bool)}:
                update.values[full_path] = differing
    return update


def note(layer: Layer, update: ConfigUpdate) -> str:
    whose = f"The config of {layer.path!r}" if layer.path else "The config"
    if update.obstacle:
        return (
            f"{whose} cannot describe this model: {update.obstacle}. Plain from_pretrained will not load it, "
            "so save it with wb.save() and load it with workbench.restore()."
        )
    changed = ", ".join(f"{name}={value}" for name, value in update.values.get(layer.path, {}).items())
    return f"{whose} {f'now has {changed}' if changed else 'still fits'}, so plain from_pretrained loads this model."
