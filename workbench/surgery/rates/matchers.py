"""Depths from a matcher in timm's form."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.model.structure.rate_plan import Matcher
from workbench.model.structure.tree import Tree
from workbench.surgery.layers import walk

JOIN_PREVIOUS = (99999,)  # timm's marker, which its models' matchers contain
Rank = tuple[float, ...]


def depths_by_matcher(names: Iterable[str], matcher: Matcher) -> dict[str, int]:
    """Sort the names by the rank that the matcher gives them, and number the ranks from zero."""
    try:
        rank_of = _ranker(matcher)
        ranks = {name: rank_of(name) for name in names}
        ordered = sorted(set(ranks.values()))
    except Exception as error:
        raise WorkbenchError(
            f"The matcher does not work ({describe_error(error)}). Give a function from a name to a number, or a dict "
            "of patterns that capture only numbers, such as {'stem': '^conv1', 'blocks': r'^blocks\\.(\\d+)'}."
        ) from error
    depth_of, depth = {}, -1
    for rank in ordered:
        depth += depth < 0 or rank[-1:] != JOIN_PREVIOUS
        depth_of[rank] = depth
    return {name: depth_of[rank] for name, rank in sorted(ranks.items(), key=lambda item: item[1])}


def _ranker(matcher: Matcher) -> Callable[[str], Rank]:
    if callable(matcher):
        function = matcher
        return lambda name: tuple(rank) if isinstance(rank := function(name), Iterable) else (rank,)
    rules: list[tuple[re.Pattern[str], Any, Any]] = []
    for position, entry in enumerate(matcher.values() if isinstance(matcher, Mapping) else _not_text(matcher)):
        if isinstance(entry, str | re.Pattern):
            rules.append((re.compile(entry), (position,), None))
        elif isinstance(matcher, Mapping):
            rules += [(re.compile(pattern), (position,), after) for pattern, after in entry or ()]
        else:  # timm's compiled form
            rules.append((re.compile(entry[0]), entry[1], entry[2]))

    def rank(name: str) -> Rank:
        for pattern, before, after in rules:
            if match := pattern.match(name):
                captured = [group for group in match.groups() if group is not None]
                return tuple(map(float, [*(before or ()), *captured, *(after or ())]))
        return (math.inf,)

    return rank


def _not_text(matcher: Any) -> Any:
    return [matcher] if isinstance(matcher, str) else matcher


def group_parameters(
    model: nn.Module, matcher: Matcher, *, return_values: bool = False, reverse: bool = False
) -> dict[Any, Any]:
    """Parameter names by depth; with `return_values` the parameters; with `reverse` the map from name to depth.

    A matcher is a function from a name to a number or a tuple, or a dict of patterns in order. Numbers that a pattern
    captures split its group. An entry may be a list of `(pattern, suffix)`, where the suffix `JOIN_PREVIOUS` merges
    the match into the group before it. Names that match nothing form the last group.
    """
    return _grouped(Tree(model).parameters, matcher, return_values, reverse)


def group_modules(
    model: nn.Module, matcher: Matcher, *, return_values: bool = False, reverse: bool = False
) -> dict[Any, Any]:
    """As `group_parameters`, for the modules that have parameters of their own."""
    modules = {path: module for path, module in walk(model, depth_first=True) if module._parameters}
    return _grouped(modules, matcher, return_values, reverse)


def _grouped(items: Mapping[str, Any], matcher: Matcher, return_values: bool, reverse: bool) -> dict[Any, Any]:
    if return_values and reverse:
        raise WorkbenchError("reverse=True maps names to depths, so it cannot be combined with return_values=True.")
    depths = depths_by_matcher(items, matcher)
    if reverse:
        return depths
    groups: dict[int, list[Any]] = {}
    for name, depth in depths.items():
        groups.setdefault(depth, []).append(items[name] if return_values else name)
    return groups
