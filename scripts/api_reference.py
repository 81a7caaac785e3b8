"""Write docs/api.md from the public names and their docstrings.

python -m scripts.api_reference
"""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import workbench
from workbench.widgets.panel import Panel

MODULES = (workbench, workbench.surgery, workbench.training, workbench.widgets)
PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# API reference

These are the public names. The [architecture page](architecture.md) has those for adding an edit or a panel. Anything
else, such as a deeper module, may change. This page is generated from the docstrings by
`python -m scripts.api_reference`."""
# Widgets have many methods for the browser's use. Their public face is their traits.
_WIDGET_MEMBERS = {"panel"}
# Users get these from the package and never construct them, so their constructors are not public.
RECEIVED = (
    workbench.ChannelGroup,
    workbench.ChannelGroups,
    workbench.Checkpoint,
    workbench.Diff,
    workbench.FeatureModel,
    workbench.Placeholder,
    workbench.Resumed,
    workbench.Selection,
    workbench.surgery.PruningLayer,
    workbench.training.Sample,
    workbench.training.Watcher,
    *workbench.Report.__subclasses__(),  # a custom edit does construct a plain Report
)


def public_objects() -> Iterator[tuple[ModuleType, str, Any]]:
    """Each public name with its module, a class followed by its members."""
    for module in MODULES:
        for name in sorted(module.__all__, key=lambda name: (name != "Workbench", name.lower())):
            if not inspect.ismodule(value := getattr(module, name)):
                yield module, name, value
                yield from ((module, f"{name}.{key}", member) for key, member in _members(value))


def _members(value: Any) -> list[tuple[str, Any]]:
    if not inspect.isclass(value) or issubclass(value, Panel):  # a panel's traits are the fields of its form
        return []
    own = [base for base in reversed(value.__mro__) if base.__module__.startswith("workbench.")]
    found = {key: inspect.getattr_static(value, key) for base in own for key in vars(base) if not key.startswith("_")}
    if hasattr(value, "class_traits"):
        return [(key, each) for key, each in sorted(found.items()) if key in {*_WIDGET_MEMBERS, *value.class_traits()}]
    inherited = {key for base in value.__mro__ if base.__module__.startswith("torch.") for key in vars(base)}
    found = {key: each for key, each in found.items() if key not in inherited}  # PyTorch documents those
    fields = {field.name: field for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
    found |= {key: field for key, field in fields.items() if not key.startswith("_")}
    return sorted(found.items())


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """What a call takes, without `self` and annotations. None for what users do not call."""
    function = getattr(value, "__func__", value)
    if inspect.isclass(function):
        if issubclass(function, RECEIVED):
            return None
        function = function.__init__
    if not inspect.isfunction(function):
        return None
    listed = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name not in ("self", "cls")]


def _docstring(value: Any) -> str:
    if not (inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)):
        return ""
    text = inspect.getdoc(value) or ""
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text  # made by dataclass


def reference() -> str:
    parts, seen = [INTRODUCTION], set()
    objects = list(public_objects())
    for module, name, value in objects:
        if module not in seen:
            seen.add(module)
            parts += [f"## {module.__name__}", inspect.getdoc(module) or ""]
        taken, text = parameters(value), _docstring(value)
        call = "" if taken is None else str(inspect.Signature(taken))
        if "." not in name:
            plain = [
                f"`{other.partition('.')[2]}`"
                for home, other, member in objects
                if home is module and other.startswith(f"{name}.") and parameters(member) is None
                if not _docstring(member)
            ]
            parts += [f"### {name}", f"`{name}{call}`" * bool(call), text]
            parts.append(f"Attributes: {', '.join(plain)}." * bool(plain))
        elif call or text:
            parts += [f"#### {name}", f"`{name.partition('.')[2]}{call}`" * bool(call), text]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
