"""One set of names for the settings of SGD, Adam, AdamW, RMSprop and their relatives."""

import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, did_you_mean, quoted
from workbench.base.patterns import name_matcher
from workbench.training import schedulers, weight_decay
from workbench.training.group_options import add_buffers
from workbench.training.optimizers import checked_optimizer

GroupDict = dict[str, Any]
GroupChoice = int | str | Iterable[int | str] | None
GroupValues = float | Sequence[float]

# Where each setting may be kept: a key of the group, and a position if that holds a tuple.
_PLACES: dict[str, tuple[tuple[str, int | None], ...]] = {
    "lr": (("lr", None),),
    "momentum": (("betas", 0), ("momentum", None)),
    "beta": (("betas", 1), ("alpha", None), ("rho", None)),
    "weight_decay": (("weight_decay", None),),
}


def group_names(optimizer: Optimizer) -> list[str]:
    """A different name for each group: its own, or else its position."""
    names = [str(group.get("name", f"group {index}")) for index, group in enumerate(optimizer.param_groups)]
    return [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _place(group: GroupDict, name: str) -> tuple[str, int | None] | None:
    if name == "beta" and "lambd" in group:
        return None  # ASGD's alpha is a power, not an average
    return next((place for place in _PLACES[name] if place[0] in group), None)


def read_setting(group: GroupDict, name: str) -> float | None:
    if (place := _place(group, name)) is None:
        return None
    value = group[place[0]] if place[1] is None else group[place[0]][place[1]]
    return None if value is None else float(value)


def as_option(group: GroupDict, name: str, value: float) -> dict[str, Any]:
    """The group's option with this value for the setting, under the optimizer's own name for it."""
    place = _place(group, name)
    assert place is not None
    key, position = place
    if position is None:
        return {key: value}
    return {key: tuple(value if index == position else float(each) for index, each in enumerate(group[key]))}


def write_setting(optimizer: Optimizer, group: GroupDict, name: str, value: float) -> None:
    place = _place(group, name)
    assert place is not None
    key, position = place
    present = group[key] if position is None else group[key][position]
    if isinstance(present, Tensor):  # kept as a tensor so that a compiled step does not compile again
        new: Any = torch.full_like(present, value)
    else:
        new = value
    group[key] = new if position is None else (*group[key][:position], new, *group[key][position + 1 :])
    if key == "momentum" and not present:
        add_buffers(optimizer, group)


class _Setting:
    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, controls: "OptimizerControls | None", owner: type) -> Any:
        return self if controls is None else controls.get(self._name)

    def __set__(self, controls: "OptimizerControls", value: GroupValues) -> None:
        controls.set(**{self._name: value})  # type: ignore[arg-type]


class OptimizerControls:
    """Reads and sets `lr`, `momentum`, `beta` and `weight_decay`, whatever the optimizer calls them.

    Each reads as a list with an item for each group, and takes a number for all groups or such a list.
    """

    lr = _Setting("The learning rates. A running scheduler carries on from a rate that is set.")
    momentum = _Setting("`momentum`, or Adam's first beta.")
    beta = _Setting("Adam's second beta, or RMSprop's `alpha`.")
    weight_decay = _Setting("The weight decay, coupled or not.")

    __slots__ = ("optimizer",)  # so that a misspelt setting is an error

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = checked_optimizer(optimizer)

    def get(self, name: str, groups: GroupChoice = None) -> list[float | None]:
        """A setting of each chosen group, or None where there is none. `groups` are positions, names or globs."""
        arguments.choice("The setting", name, _PLACES)
        weight_decay.restore_setting(self.optimizer)
        return [read_setting(self.optimizer.param_groups[index], name) for index in self._chosen(groups)]

    def set(self, groups: GroupChoice = None, **settings: GroupValues) -> None:
        """Set any of the four for the chosen groups, or for all. If one value is wrong, nothing changes."""
        chosen, all_groups = self._chosen(groups), self.optimizer.param_groups
        if not settings:
            raise WorkbenchError(f"Say what to set: {quoted(_PLACES, last='or')}.")
        checked = {name: self._checked(name, values, chosen) for name, values in settings.items()}
        weight_decay.restore_setting(self.optimizer)
        running = schedulers.schedulers_of(self.optimizer, None) if "lr" in checked else []
        for name, values in checked.items():
            for index, value in zip(chosen, values, strict=True):
                group = all_groups[index]
                if name == "lr" and "initial_lr" in group:
                    base, now = schedulers.base_rate(group), float(group["lr"])
                    schedulers.set_base_rate(self.optimizer, running, index, base, base * value / now if now else value)
                write_setting(self.optimizer, group, name, value)

    def _checked(self, name: str, values: Any, chosen: list[int]) -> list[float]:
        arguments.choice("The setting", name, _PLACES)
        names = group_names(self.optimizer)
        if any(_place(self.optimizer.param_groups[index], name) is None for index in chosen):
            raise WorkbenchError(f"{type(self.optimizer).__name__} has no {name}.")
        values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
        listed = list(values) if isinstance(values, list | tuple) else [values] * len(chosen)
        if len(listed) != len(chosen):
            raise WorkbenchError(
                f"{name} has {len(listed)} values, but there are {len(chosen)} groups to set: "
                f"{quoted((names[index] for index in chosen), 8)}. Give one number, or one for each."
            )
        numbers = [arguments.number(f"{name} of {names[i]!r}", value) for i, value in zip(chosen, listed, strict=True)]
        if name in ("momentum", "beta") and max(numbers) >= 1:
            raise WorkbenchError(f"{name} must be below 1, but it is {max(numbers):g}.")
        return numbers

    def _chosen(self, groups: GroupChoice) -> list[int]:
        names = group_names(self.optimizer)
        if groups is None:
            return list(range(len(names)))
        chosen: list[int] = []
        for each in groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]:
            if isinstance(each, str):
                found = [i for i, name in enumerate(names) if name == each or name_matcher(each)(name)]
            else:
                found = [int(each) % len(names)] if each in range(-len(names), len(names)) else []
            if not found:
                hint = did_you_mean(str(each), names) or f" Its {len(names)} groups are {quoted(names, 8)}."
                raise WorkbenchError(f"The optimizer has no group {each!r}.{hint}")
            chosen += found
        if not chosen:
            raise WorkbenchError("The list of groups is empty. Leave it out to mean all of them.")
        return list(dict.fromkeys(chosen))

    def reset(self, groups: GroupChoice = None) -> None:
        """Forget the moments and step counts of the chosen groups, or of all. The settings stay."""
        chosen = [self.optimizer.param_groups[index] for index in self._chosen(groups)]
        fresh = self._build([{**group, "params": [*group["params"]]} for group in chosen])
        for group in chosen:
            for parameter in group["params"]:
                self.optimizer.state.pop(parameter, None)
        self.optimizer.state.update(fresh.state)  # Adagrad fills its state when it is built

    def rebuild(self, groups: Iterable[Any], *, keep_state: bool = False) -> Optimizer:
        """A new optimizer of the same class on other groups or parameters, which these controls then serve.

        What a group leaves out comes from the old group of its name, or else from the one that held its parameters.
        With `keep_state=True`, parameters keep their moments. A scheduler has to be built again.
        """
        given = list(groups) if isinstance(groups, Iterable) and not isinstance(groups, Tensor) else []
        if not given:
            raise WorkbenchError("rebuild needs a list of groups or of parameters, such as wb.param_groups().")
        weight_decay.restore_setting(self.optimizer)
        described = given if all(isinstance(each, Mapping) for each in given) else [{"params": given}]
        new = self._build([self._completed(dict(group)) for group in described])
        for parameter in (each for group in new.param_groups for each in group["params"] if keep_state):
            if parameter in self.optimizer.state:
                new.state[parameter] = copy.deepcopy(self.optimizer.state[parameter])
        weight_decay.carry_over(self.optimizer, new)
        self.optimizer = new
        return new

    def _completed(self, group: GroupDict) -> GroupDict:
        if "params" not in group:
            raise WorkbenchError(f"A group needs 'params', but one has only {quoted(group)}.")
        parameters = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        ids, old = set(map(id, parameters)), self.optimizer.param_groups
        namesakes = [each for each in old if "name" in group and each.get("name") == group["name"]]
        source = max(namesakes or old, key=lambda each: len(ids.intersection(map(id, each["params"]))))
        left_out = ("params", "param_names", "name", *schedulers.SCHEDULE_KEYS)
        settings = {key: copy.deepcopy(value) for key, value in source.items() if key not in left_out}
        if "initial_lr" in source:
            settings["lr"] = schedulers.base_rate(source)
        return {**settings, **group, "params": parameters}

    def _build(self, groups: list[GroupDict]) -> Optimizer:
        kind = type(self.optimizer)
        accepted = inspect.signature(kind.__init__).parameters
        try:
            return kind(groups, **{key: value for key, value in self.optimizer.defaults.items() if key in accepted})
        except (TypeError, ValueError, RuntimeError) as error:
            raise WorkbenchError(
                f"Cannot build a {kind.__name__} on these groups ({describe_error(error)})."
            ) from error

    def __repr__(self) -> str:
        columns = {name: self.get(name) for name in _PLACES}
        lines = [
            f"  {name}: " + ", ".join(f"{key} {row[index]:g}" for key, row in columns.items() if row[index] is not None)
            for index, name in enumerate(group_names(self.optimizer))
        ]
        return "\n".join([type(self.optimizer).__name__, *lines])
