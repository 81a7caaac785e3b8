"""Replacements that have a name, so that a recipe can hold them and the widget can offer them with a form."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from workbench.base.errors import WorkbenchError, did_you_mean, quoted

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
Applies = type | tuple[type, ...] | Callable[[nn.Module], bool] | None


@dataclass(frozen=True)
class Option:
    default: Any
    choices: tuple[Any, ...] = ()

    def checked(self, name: str, value: Any) -> Any:
        expected = type(self.default)
        if self.choices and value not in self.choices:
            raise WorkbenchError(f"{name} must be {quoted(self.choices, 20, 'or')}, but it is {value!r}.")
        if expected is float and type(value) is int:
            return float(value)
        if expected in (bool, int, float, str) and not isinstance(value, expected):
            raise WorkbenchError(f"{name} must be of type {expected.__name__}, like {self.default!r}; it is {value!r}.")
        return value


@dataclass(frozen=True)
class Replacement:
    name: str
    factory: Callable[..., nn.Module]
    applies_to: Applies
    options: Mapping[str, Option]

    @property
    def description(self) -> str:
        return (inspect.getdoc(self.factory) or self.name).splitlines()[0]

    def applies(self, module: nn.Module) -> bool:
        if isinstance(self.applies_to, type | tuple):
            return isinstance(module, self.applies_to)
        return self.applies_to is None or self.applies_to(module)

    def resolved_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in self.options:
                offer = f"Its options are {quoted(self.options, 20)}." if self.options else "It takes none."
                raise WorkbenchError(f"The replacement {self.name!r} has no option {name!r}. {offer}")
        return {name: option.checked(name, given.get(name, option.default)) for name, option in self.options.items()}


REPLACEMENTS: dict[str, Replacement] = {}


def register_replacement(name: str, *, applies_to: Applies = None) -> Callable[[Factory], Factory]:
    """A decorator that names a factory `fn(old, option=default, ...)` for `replace` and for the Replace panel.

    With `applies_to`, a class or a predicate, it replaces each layer within the target that fits. Without, it replaces
    the target itself. Every option needs a default, and one annotated with `Literal[...]` becomes a drop-down list.
    """
    if not isinstance(name, str) or not name:
        raise WorkbenchError("A replacement needs a name, as in @register_replacement('my_layer').")

    def register(factory: Factory) -> Factory:
        options = {}
        for parameter in list(inspect.signature(factory, eval_str=True).parameters.values())[1:]:
            if parameter.default is parameter.empty or parameter.name in ("target", "seed", "dry_run", "replacement"):
                raise WorkbenchError(
                    f"The option {parameter.name!r} of {name!r} needs a default, and a name not used by replace."
                )
            listed = typing.get_origin(parameter.annotation) is typing.Literal
            options[parameter.name] = Option(parameter.default, typing.get_args(parameter.annotation) if listed else ())
        REPLACEMENTS[name] = Replacement(name, factory, applies_to, options)
        return factory

    return register


def find_replacement(name: str) -> Replacement:
    if name not in REPLACEMENTS:
        raise WorkbenchError(
            f"No replacement is named {name!r}.{did_you_mean(name, REPLACEMENTS)} "
            f"The registered ones are {quoted(REPLACEMENTS, 20)}; add your own with register_replacement."
        )
    return REPLACEMENTS[name]
