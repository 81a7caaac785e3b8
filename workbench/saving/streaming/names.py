"""Giving a checkpoint's tensors the names that a recipe knows them by."""

from collections.abc import Collection

from workbench.editing.recipe import Recipe
from workbench.model.structure.wrappers import WRAPPER_PARTS


def aligned(names: Collection[str], recipe: Recipe) -> dict[str, str]:
    """New names, without wrappers. If the first recorded tensors differ from them by one prefix, that is mended too."""
    plain = {name: WRAPPER_PARTS.sub("", name) for name in names}
    if len(set(plain.values())) < len(plain):
        return {name: name for name in names}
    wanted = _first_expected(recipe)
    first = next(iter(wanted), None)
    if first is None or first in plain.values():
        return plain
    options = []
    for name in plain.values():
        if name.endswith(f".{first}"):
            options.append({old: new.removeprefix(name.removesuffix(first)) for old, new in plain.items()})
        elif first.endswith(f".{name}") and "." in name:
            options.append({old: first.removesuffix(name) + new for old, new in plain.items()})
    fitting = [each for each in options if len(new := set(each.values())) == len(plain) and _holds(new, wanted)]
    return fitting[0] if len(fitting) == 1 else plain


def _first_expected(recipe: Recipe) -> dict[str, list[str]]:
    """The tensors of the first step that records any, each with all its names. Later steps may see them renumbered."""
    for step in recipe:
        expects = step.result.get("expects")
        if isinstance(expects, dict) and isinstance(shapes := expects.get("shapes"), dict):
            also = expects["also"] if isinstance(expects.get("also"), dict) else {}
            return {name: [name, *(also[name] if isinstance(also.get(name), list) else ())] for name in shapes}
    return {}


def _holds(names: set[str], wanted: dict[str, list[str]]) -> bool:
    return all(any(str(name) in names for name in each) for each in wanted.values())
