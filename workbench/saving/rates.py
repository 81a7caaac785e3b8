"""A rate plan as data."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from workbench.model.structure.rate_plan import PickedGroup, RatePlan
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import as_data
from workbench.surgery.rates.matchers import depths_by_matcher


def rates_as_data(plan: RatePlan, tree: Tree) -> dict[str, Any]:
    """A matcher that is a function becomes the depths that it gives this model, as patterns in timm's compiled form."""
    matcher = plan.matcher
    if callable(matcher):
        names: dict[int, list[str]] = {}
        for name, depth in depths_by_matcher(tree.parameters, matcher).items():
            names.setdefault(depth, []).append(re.escape(name))
        matcher = [[f"(?:{'|'.join(each)})$", [depth], None] for depth, each in names.items()]
    data: dict[str, Any] = as_data(dataclasses.asdict(dataclasses.replace(plan, matcher=None)))
    return data | {"matcher": as_data(matcher)}


def rates_from_data(data: Mapping[str, Any]) -> RatePlan:
    groups: dict[str, Any] = {
        key: tuple(PickedGroup(**{**group, "names": tuple(group["names"])}) for group in data[key])
        for key in ("picked", "overrides")
    }
    return RatePlan(**{**data, **groups})
