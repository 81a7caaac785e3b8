"""A rate plan as data, for saved models and an optimizer's state."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from workbench.model.structure.rate_plan import LISTS, SETTINGS, Override, PartRule, PickedGroup, RatePlan
from workbench.model.structure.scopes import Scope
from workbench.model.structure.tree import Tree
from workbench.surgery.plain_data import as_data
from workbench.surgery.rates.matchers import depths_by_matcher
from workbench.surgery.rates.options import checked_values

_RATES = ("lr", "weight_decay")


def rates_as_data(plan: RatePlan, tree: Tree) -> dict[str, Any]:
    def settings(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _as_patterns(value, tree) if callable(value) else value for name, value in values.items()}

    def entry(each: PartRule | PickedGroup | Override) -> dict[str, Any]:
        fields = {name: value for name, value in vars(each).items() if name not in ("scope", "settings")}
        own = {"settings": settings(each.settings)} if isinstance(each, PartRule) else {}
        return fields | own | {"scope": each.scope and vars(each.scope)}

    lists = {key: [entry(each) for each in getattr(plan, key)] for key in LISTS}
    data: dict[str, Any] = as_data(settings(vars(plan)) | lists)
    return data


def rates_as_text(plan: RatePlan, tree: Tree) -> str:
    return json.dumps(rates_as_data(plan, tree))


def rates_from_text(text: str, present: RatePlan, tree: Tree) -> RatePlan:
    """A matcher of the `present` plan that gives the same depths stays, since a function also serves new layers."""
    data = json.loads(text)
    plan, is_alike = rates_from_data(data), data["matcher"] == rates_as_data(present, tree)["matcher"]
    return dataclasses.replace(plan, matcher=present.matcher) if is_alike else plan


def _as_patterns(matcher: Any, tree: Tree) -> list[Any]:
    """A function becomes the depths that it gives this model, as patterns in timm's compiled form."""
    names: dict[int, list[str]] = {}
    for name, depth in depths_by_matcher(tree.parameters, matcher).items():
        names.setdefault(depth, []).append(re.escape(name))
    return [[f"(?:{'|'.join(each)})$", [depth], None] for depth, each in names.items()]


def rates_from_data(data: Mapping[str, Any]) -> RatePlan:
    return RatePlan(
        **{name: data[name] for name in (*SETTINGS, "scale", "chosen") if name in data},
        options=checked_values(data.get("options", {})),
        parts=tuple(PartRule(**_fields(each)) for each in data.get("parts", ())),
        picked=tuple(PickedGroup(**_fields(each, is_picked=True)) for each in data["picked"]),
        overrides=tuple(Override(**_fields(each)) for each in data["overrides"]),
        lent=tuple(Override(**_fields(each)) for each in data.get("lent", ())),
    )


def _fields(entry: Mapping[str, Any], *, is_picked: bool = False) -> dict[str, Any]:
    if "scope" not in entry:  # as the first release wrote it
        rates = {key: entry[key] for key in _RATES if entry[key] is not None}
        return {"name": entry["name"], "scope": Scope(tuple(entry["names"])) if is_picked else None, "options": rates}
    found = entry["scope"]
    scope = found and Scope(tuple(found["names"]), None if found["vectors"] is None else tuple(found["vectors"]))
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in entry["options"].items()}
    return {**entry, "scope": scope, "options": options}
