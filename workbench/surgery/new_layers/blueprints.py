"""Layers as data: the class and constructor arguments of `torch.nn` layers.

A blueprint is {"layer": "Linear", "arguments": {...}}, {"layer": "Sequential", "children": {...}}, or {"layer": "old"}
for the layer that is being replaced.
"""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean
from workbench.surgery.python_code import Code, call, literal

Blueprint = dict[str, Any]
MAX_ELEMENTS = 1 << 32


def is_blueprint(value: object) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("layer"), str)
        and set(value) <= {"layer", "arguments", "children"}
    )


def describe(module: nn.Module, old: nn.Module | None = None) -> Blueprint | None:
    """The blueprint of a module, or None if building one would not give the same layer."""
    cls = type(module)
    if module is old:
        return {"layer": "old"}
    if getattr(nn, cls.__name__, None) is not cls or module._forward_hooks or module._forward_pre_hooks:
        return None
    if cls is nn.Sequential:
        children = {key: child and describe(child, old) for key, child in module._modules.items()}
        return {"layer": "Sequential", "children": children} if all(children.values()) else None
    blueprint = {"layer": cls.__name__, "arguments": _arguments(module)}
    try:
        with torch.device("meta"):
            return blueprint if _outline(_construct(blueprint, None)) == _outline(module) else None
    except WorkbenchError:
        return None


def _arguments(module: nn.Module) -> dict[str, Any]:
    signature = inspect.signature(nn.RNNBase if isinstance(module, nn.RNNBase) else type(module))
    found = {}
    for name, parameter in signature.parameters.items():
        value = getattr(module, name, parameter.default)
        if name == "bias" and not isinstance(value, bool):
            value = value is not None
        same_everywhere = isinstance(value, tuple) and set(value) == {parameter.default}
        if is_plain(value) and value != parameter.default and not same_everywhere:
            found[name] = list(value) if isinstance(value, tuple) else value
    if isinstance(module, nn.RNNBase):
        del found["mode"]
    return found


def is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _outline(module: nn.Module) -> list[Any]:
    """All that tells two layers apart, except their values."""

    def settings(each: nn.Module) -> dict[str, Any]:
        public = {k: v for k, v in vars(each).items() if not k.startswith("_") and k != "training"}
        return {
            k: _tuples(v) if is_plain(v) else getattr(v, "__name__", None) for k, v in public.items() if k != "train"
        }

    shapes = {
        name: None if nn.parameter.is_lazy(t) else t.shape for name, t in module.state_dict(keep_vars=True).items()
    }
    return [shapes, *((type(each), settings(each)) for each in module.modules())]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def build(blueprint: Blueprint, old: nn.Module | None = None) -> nn.Module:
    """Construct a layer from data. Only `torch.nn` classes are ever called, with plain arguments."""
    with torch.device("meta"):
        outline = _construct(blueprint, nn.Identity() if old is not None else None)
    size = sum(t.numel() for t in outline.state_dict(keep_vars=True).values() if not nn.parameter.is_lazy(t))
    if size > MAX_ELEMENTS:
        raise WorkbenchError(f"The new layer would have {size:,} values. The limit for a recipe is {MAX_ELEMENTS:,}.")
    return _construct(blueprint, old)


def _construct(blueprint: Blueprint, old: nn.Module | None) -> nn.Module:
    if not is_blueprint(blueprint):
        raise WorkbenchError(f"{blueprint!r} does not describe a layer. Write, for example, {{layer: GELU}}.")
    name = blueprint["layer"].removeprefix("torch.").removeprefix("nn.")
    if name == "old" and old is not None:
        return old
    if name not in layer_classes():
        raise WorkbenchError(f"torch.nn has no layer {name!r}.{did_you_mean(name, layer_classes())}")
    try:
        if name == "Sequential":
            children = blueprint.get("children") or {}
            return nn.Sequential(OrderedDict((key, _construct(child, old)) for key, child in children.items()))
        options = {key: _tuples(value) for key, value in (blueprint.get("arguments") or {}).items()}
        repeats = [value for key, value in options.items() if "layers" in key and isinstance(value, int)]
        if "device" in options or max(repeats, default=0) > 1000:
            raise ValueError("it may not name a device, or have over 1,000 layers")
        module: nn.Module = getattr(nn, name)(**options)
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"Cannot build nn.{name} from these arguments ({describe_error(error)}).") from error
    return module


def layer_classes() -> list[str]:
    return [name for name in nn.modules.__all__ if issubclass(getattr(nn, name), nn.Module)]


def blueprint_code(blueprint: Blueprint) -> Code:
    name = str(blueprint["layer"]).removeprefix("torch.").removeprefix("nn.")
    if name == "old":
        return Code("old")
    if name not in layer_classes():
        raise WorkbenchError(f"torch.nn has no layer {name!r}.")
    if name != "Sequential":
        return call(f"nn.{name}", (), {key: _tuples(v) for key, v in (blueprint.get("arguments") or {}).items()})
    children = {key: blueprint_code(child) for key, child in (blueprint.get("children") or {}).items()}
    if list(children) == [str(index) for index in range(len(children))]:
        return call("nn.Sequential", children.values())
    return Code(f"nn.Sequential(OrderedDict({literal(children)}))")
