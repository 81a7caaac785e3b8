"""Checks of the optimizer's options that a group can carry, such as betas."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.structure.rate_plan import SETTINGS, Options

_NOT_OPTIONS = ("self", "params", "name", "defaults", "target", "into", "twin", "dry_run", *SETTINGS)


def _defaults_of(cls: type) -> dict[str, Any]:
    with suppress(ValueError, TypeError):  # it has no signature
        taken = inspect.signature(cls).parameters.values()
        return {p.name: p.default for p in taken if p.default is not p.empty and p.name not in _NOT_OPTIONS}
    return {}


@functools.cache
def torch_options() -> dict[str, list[Any]]:
    """The options of PyTorch's own optimizers, each with the defaults that they give it."""
    found: dict[str, list[Any]] = {}
    for cls in vars(torch.optim).values():
        if isinstance(cls, type) and issubclass(cls, Optimizer):
            for name, default in _defaults_of(cls).items():
                found.setdefault(name, []).append(default)
    return found


def _subclasses(cls: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)


def options_of(optimizers: Sequence[Any]) -> dict[str, Any]:
    """The defaults of the options that these take for each group, apart from the rate and the weight decay."""
    defaults = [getattr(each, "defaults", each.param_groups[0]) for each in reversed(optimizers)]
    return {name: value for each in defaults for name, value in each.items() if name not in _NOT_OPTIONS}


def check_names(options: Options, optimizers: Sequence[Any] = ()) -> None:
    """An optimizer ignores a key that it does not know, so a misspelt one would do nothing, in silence."""
    known = options_of(optimizers) if optimizers else torch_options()
    for name, value in options.items():
        if name in known:
            if optimizers and value is not None:
                _like(name, value, [options_of([each])[name] for each in optimizers if name in options_of([each])])
            continue
        hint = did_you_mean(name, [*known, *SETTINGS])
        if optimizers:
            holder = " or ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
            hint = hint or f" Use {quoted(known, 20, 'or')}."
            raise WorkbenchError(f"{name!r} is not an option of {holder}.{hint}")
        is_slip = difflib.get_close_matches(name, [*known, *SETTINGS, "learning_rate"], cutoff=0.8)
        if is_slip or not any(name in _defaults_of(cls) for cls in _subclasses(Optimizer)):
            raise WorkbenchError(
                f"{name!r} is not an option of PyTorch's optimizers.{hint} If it is one of yours, attach that first."
            )


def checked_values(options: Options) -> dict[str, Any]:
    """With tuples for lists, as optimizers keep them. None stands for the optimizer's default."""
    if not isinstance(options, Mapping):
        raise WorkbenchError(f"The options must be a mapping, such as {{'eps': 1e-6}}, but they are {options!r}.")
    if taken := [name for name in options if name in _NOT_OPTIONS]:
        raise WorkbenchError(f"{taken[0]!r} cannot be set as an option of a group.")
    return {name: None if value is None else _value(name, value) for name, value in options.items()}


def _value(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = tuple(None if item is None else _plain(name, item) for item in value)
    else:
        value = _plain(name, value)
    if name == "betas" and not (isinstance(value, tuple) and len(value) > 1 and all(map(_is_decay, value))):
        raise WorkbenchError(f"betas must be numbers from 0 to below 1, such as (0.9, 0.999), but it is {value!r}.")
    if name != "betas" and name in torch_options():
        _like(name, value, torch_options()[name])
    return value


def _is_decay(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, str):  # PyYAML reads `1e-8` as text
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise WorkbenchError(f"{name} must be a number, a tuple of numbers, True, False or text, but it is {value!r}.")


def _like(name: str, value: Any, defaults: list[Any]) -> None:
    """The value must have the form of one of the defaults."""

    def form(each: Any) -> str:
        if isinstance(each, list | tuple):
            return f"{len(each)} numbers"
        return "True or False" if isinstance(each, bool) else "text" if isinstance(each, str) else "a number"

    forms = dict.fromkeys(map(form, defaults))
    if None not in defaults and form(value) not in forms:
        raise WorkbenchError(f"{name} must be {' or '.join(forms)}, but it is {value!r}.")
    if name in torch_options() and form(value) == "a number" and name != "beta2_decay":
        arguments.number(name, value)
