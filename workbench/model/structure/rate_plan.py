"""The settings from which parameter groups are worked out, afresh, whenever they are needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from workbench.model.structure.scopes import Scope
from workbench.model.structure.selection import Spec

Matcher = Mapping[str, Any] | Sequence[Any] | Callable[[str], Any]
Options = Mapping[str, Any]  # keys of an optimizer's param group, such as lr and betas


@dataclass(frozen=True)
class Rule:
    lr: float = 1e-3
    layer_decay: float = 1.0
    weight_decay: float = 0.0
    min_scale: float = 0.0
    decay_biases: bool = False
    decay_norms: bool = False
    decay_listed: bool = False
    matcher: Matcher | None = None
    options: Options = field(default_factory=dict)


SETTINGS = tuple(each.name for each in fields(Rule) if each.name != "options")
LISTS = ("parts", "picked", "overrides", "lent")  # of a plan


def decided_by(settings: Iterable[str]) -> set[str]:
    """The keys of a param group that these settings of a rule decide."""
    return {"weight_decay" if name.startswith(("weight_", "decay_")) else "lr" for name in settings}


@dataclass(frozen=True, eq=False)
class PartRule:
    """A rule for some layers. What it does not set comes from the rules around it."""

    name: str
    scope: Scope
    settings: Mapping[str, Any]
    options: Options
    spec: Spec = None  # the target as it was given: layers that are added later join if they match it

    @property
    def has_own_depths(self) -> bool:
        return "lr" in decided_by(self.settings)


@dataclass(frozen=True, eq=False)
class PickedGroup:
    """A group picked by hand."""

    name: str
    scope: Scope
    options: Options


@dataclass(frozen=True, eq=False)
class Override:
    """What was set by hand for the parameters of one group, which was called `name` at the time."""

    name: str
    scope: Scope | None  # None in what the first release stored: it holds for whichever group has the name
    options: Options
    within: str | None = None  # the picked group that the parameters were in


@dataclass(frozen=True)
class RatePlan(Rule):
    """The whole model's rule, and what wins over it. In each list, a later entry wins."""

    parts: tuple[PartRule, ...] = ()
    picked: tuple[PickedGroup, ...] = ()
    overrides: tuple[Override, ...] = ()
    # What an optimizer that the user grouped has where it differs from the general rule. All the above win over it.
    lent: tuple[Override, ...] = ()
    scale: float = 1.0  # all factors of `scale_rates`. The rates here include it; an optimizer's own follow it.
    chosen: bool = False  # whether the user has set any of this; until then an attached optimizer keeps its own groups

    def rule_within(self, parts: Sequence[PartRule]) -> Rule:
        """The rule for a parameter that lies in all these parts."""
        rule = Rule(**{name: getattr(self, name) for name in SETTINGS}, options=self.options)
        for part in parts:
            rule = replace(rule, **part.settings, options={**rule.options, **part.options})
        return rule

    def with_rule(self, settings: Mapping[str, Any], options: Options) -> Self:
        """With these for the whole model, in the place of what was lent. New rates also end its weight decays."""
        gone = {*decided_by(settings), *options, *["weight_decay"] * bool(settings)}
        lent = (replace(each, options={k: v for k, v in each.options.items() if k not in gone}) for each in self.lent)
        options = {**self.options, **options}
        return replace(self, **settings, options=options, lent=tuple(each for each in lent if each.options))

    @property
    def entries(self) -> list[PartRule | PickedGroup | Override]:
        return [entry for key in LISTS for entry in getattr(self, key)]

    def with_scopes(self, scopes: Sequence[Scope | None]) -> Self:
        """With a scope for each of `entries`. If none differs, it is this very plan."""
        if list(scopes) == [entry.scope for entry in self.entries]:
            return self
        new = iter(scopes)
        lists: dict[str, Any] = {
            key: tuple(replace(entry, scope=next(new)) for entry in getattr(self, key)) for key in LISTS
        }
        return replace(self, **lists)
